"""What all services must agree on: settings, errors, hashes and limits, and the batcher that they share."""
