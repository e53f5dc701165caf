"""Hyperparameter sweeps: search spaces, scheduling and analysis. The Ray Tune adapters are in `distributed`."""
