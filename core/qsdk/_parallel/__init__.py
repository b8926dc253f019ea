"""Layers whose weights are shared out over a device mesh."""
