"""A request's way through the scheduler: the queue, routing, and each worker's batches."""
