"""What a quantized weight means, and how it is laid out. Nothing here knows of a backend."""
