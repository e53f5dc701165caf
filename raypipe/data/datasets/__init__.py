"""Dataset discovery, validation and splitting: from files to a manifest."""
