"""Between text and tokens: the chat template, decoding as tokens come, and stop strings."""
