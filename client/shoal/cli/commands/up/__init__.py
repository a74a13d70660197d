"""`shoal up`, and the supervisor of its processes."""
