"""Fits a chat to a model's template, so that the prompt has all of the chat and no forged control token."""
