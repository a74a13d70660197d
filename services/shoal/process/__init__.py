"""A service as a process of the operating system: its start, its signals, its cores and its heap."""
