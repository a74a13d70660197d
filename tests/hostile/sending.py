"""Sends any of the hostile requests by its name."""

from shoal.client import Client, ShoalError
from tests.hostile.grammars import HOSTILE_GRAMMARS
from tests.hostile.requests import HOSTILE_REQUESTS

NAMES = [*HOSTILE_GRAMMARS, *HOSTILE_REQUESTS]


def send_hostile(name, grpc_address, http_address, grammar_seconds):
    """Returns the outcome. A request with a grammar, which may be served for long, has that deadline."""
    with Client(grpc_address) as client:
        if name in HOSTILE_REQUESTS:
            return HOSTILE_REQUESTS[name](grpc_address, http_address, client.get_model().name)
        try:
            client.generate(**HOSTILE_GRAMMARS[name](client), timeout=grammar_seconds)
        except ShoalError as error:
            return error.reason or error.code.name
        return "OK"
