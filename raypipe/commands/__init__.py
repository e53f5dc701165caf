"""One module for each CLI command and its Python function."""
