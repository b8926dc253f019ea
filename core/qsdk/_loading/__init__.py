"""The ways in for a whole model: `load_pretrained`, `quantize_model` and `explain`."""
