"""What every API calls: it binds a request to its model, runs it, and reports how it ended."""
