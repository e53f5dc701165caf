"""Crop extraction and batch sampling: from a manifest to training batches."""
