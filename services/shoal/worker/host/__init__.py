"""The machine and the process: threads, GPUs, free memory, and the watchdog."""
