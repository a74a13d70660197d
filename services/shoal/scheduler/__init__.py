"""The scheduler service: it queues requests, routes them to workers, and carries out admin calls."""
