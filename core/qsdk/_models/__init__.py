"""Whole models, as plain torch modules: making a plan for one, and carrying it out."""
