"""From files in a directory or a bucket to a manifest and training crops."""
