"""`shoal bench`."""
