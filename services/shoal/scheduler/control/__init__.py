"""Admin calls, and their fan-out to every worker."""
