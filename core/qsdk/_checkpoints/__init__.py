"""Reads checkpoints, with no need for the library that wrote them."""
