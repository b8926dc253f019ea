"""The built-in backends. The core finds them through the `qsdk` entry point, like any plugin."""
