"""Whole models: which layers to quantize, and swapping them in."""
