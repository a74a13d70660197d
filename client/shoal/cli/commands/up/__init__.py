"""`shoal up`, the placement of its workers, and the supervisor of its processes."""
