"""Model lookup and versioning, without torch."""
