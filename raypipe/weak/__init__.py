"""Weak labels: instance masks from specular highlights, bounding boxes and SAM, for images without masks."""
