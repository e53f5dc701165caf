"""Local and S3 file access."""
