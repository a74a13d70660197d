"""A request from its checks to its last token, whichever API brought it."""
