"""A model on a device: its forward pass, its limits and its memory."""
