"""Chooses and reserves the ports of a local cluster before any of its services starts."""

import socket
import sys
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, TypeVar

from shoal.cli.output.terminal import CommandError
from shoal.common.addresses import split_address
from shoal.common.settings import Settings, flag_name

S = TypeVar("S", bound=Settings)


def shift_metrics(settings: S, places: int) -> S:
    """Moves the metrics that many ports up, since all processes get one --metrics-listen. Port 0 stays."""
    if not settings.metrics_listen:
        return settings
    host, port = split_address(settings.metrics_listen)
    return replace(settings, metrics_listen=f"{host}:{port and port + places}")


def claim_ports(settings: S, ending: str = "listen", *, listeners: ExitStack, reservations: ExitStack) -> S:
    """Chooses a port for each port 0, in the fields whose names have that ending.

    A port in use is refused, since a health check could take its owner for this cluster's service.
    """
    chosen: dict[str, Any] = {}
    for field in fields(settings):
        if field.name.endswith(ending) and (address := getattr(settings, field.name)):
            host, port = split_address(address)
            try:
                family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
                if sys.platform == "linux":
                    # Linux hands out no port that is bound, yet lets a service listen there if both sockets
                    # set SO_REUSEADDR. So the port stays ours until its service starts, and over restarts.
                    reservation = reservations.enter_context(socket.socket(family))
                    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    reservation.bind(where[:2])
                    where = reservation.getsockname()
                listener = listeners.enter_context(socket.create_server(where[:2], family=family))
            except (OSError, UnicodeError) as error:
                flag, reason = flag_name(field.name), str(error.args[-1]).partition(" (while")[0]
                raise CommandError(f"{flag} {address}: cannot listen there: {reason}") from None
            chosen[field.name] = f"{host}:{listener.getsockname()[1]}"
    return replace(settings, **chosen)
