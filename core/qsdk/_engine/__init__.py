"""Generation for many requests at once. It knows a model only as a `Decoder`, and imports no transformers."""
