"""The output files of `predict`, `measure`, `suggest` and `weak-label`."""
