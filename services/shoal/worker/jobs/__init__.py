"""The requests on this worker, between the event loop and the engine's thread."""
