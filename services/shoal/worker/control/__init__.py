"""What a worker does for a control call: status, loading weights, and profiling."""
