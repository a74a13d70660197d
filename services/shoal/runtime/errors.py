"""The failure that any part of a service may report to its operator."""


class SetupError(Exception):
    """A setting, port or checkpoint cannot be used. The message is one line that says why."""
