"""The public APIs. Each translates to the one validated request, and back."""
