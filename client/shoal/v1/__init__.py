"""Generated stubs. Those of inference.proto and admin.proto are public; the rest are internal."""
