"""Segmentation metrics, temporal consistency over video frames, and instance size and shape measurements."""
