"""Mask decoding, label schemas and training targets."""
