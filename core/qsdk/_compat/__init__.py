"""Every private name of another library that the core uses, one module a library. tests/compat lists them."""
