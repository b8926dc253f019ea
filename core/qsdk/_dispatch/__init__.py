"""Finds backends, and decides which one serves a call."""
