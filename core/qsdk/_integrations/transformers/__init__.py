"""transformers. Importing this package does not import it."""
