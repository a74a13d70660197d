"""Refuses or reports the fields of a body that its API does not declare."""

import logging
from collections.abc import Sequence
from urllib.parse import quote

from shoal.apis.reading import UnknownField
from shoal.telemetry.metrics import Metrics
from shoal.tokenizer.api.http.exchange import Exchange

log = logging.getLogger(__name__)

_MAX_CHARACTERS = 128  # of one name, since proxies have little room for headers
_MAX_LOGGED = 1_000  # Callers choose the names, so the set of those that were logged needs a bound.


class UnknownFields:
    def __init__(self, strict: bool, metrics: Metrics) -> None:
        self._strict = strict
        self._logged: set[tuple[str, str]] = set()
        self._requests = metrics.meter.create_counter(
            "shoal.requests_with_ignored_fields", description="HTTP requests that had an unknown field."
        )
        self._requests.add(0)

    def handle(self, fields: Sequence[UnknownField], exchange: Exchange) -> None:
        """Refuses the fields under --strict-fields. Otherwise tells the caller and the operator of them."""
        if not fields:
            return
        if self._strict:
            raise fields[0].refusal()
        # A header holds only ASCII, and commas separate the names.
        named = [quote(str(field), safe=" []()?", errors="replace")[:_MAX_CHARACTERS] for field in fields]
        exchange.response.headers["shoal-ignored"] = ", ".join(named)
        exchange.call.span.set_attribute("shoal.ignored_fields", named)
        self._requests.add(1)
        for field, name in zip(fields, named, strict=True):
            key = (exchange.call.name, field.kind)
            if key not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(key)
                log.warning("%s ignores the unknown field %s", exchange.call.name, name)
