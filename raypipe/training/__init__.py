"""Plan a training run as a sequence of stages, and execute it identically on every rank. Nothing here imports Ray."""
