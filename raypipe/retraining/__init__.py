"""Incremental retraining: change detection, drift measurement, the promotion check and the model registry."""
