"""How a setting is declared, and how its value is checked against the declared rules."""

import math
import re
from dataclasses import field, fields
from typing import Any, TypeVar

from shoal.common.addresses import is_loopback, split_address
from shoal.common.errors import SetupError

T = TypeVar("T")

_INT32_MAX = 2**31 - 1
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII | re.IGNORECASE)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(default: T, help: str, metavar: str | None = None, **rules: Any) -> T:
    """Declares a setting. Its rules are `least`, `most`, `choices`, `needs`, `key` and `repeats`.

    `needs` names a field that must be set too, and `key` the field with the key that guards this port.
    A flag that `repeats` may be given several times. Its field holds the values, one on each line.
    """
    return field(default=default, repr=metavar != "KEY", metadata={"help": help, "metavar": metavar, **rules})


def check_flags(settings: Any) -> None:
    """Raises a SetupError that names the first flag whose value breaks one of its rules."""
    for each in fields(settings):
        if (value := getattr(settings, each.name)) is None:
            continue
        for one in value.split("\n") if each.metadata.get("repeats") else [value]:
            try:
                _check_value(settings, one, **each.metadata)
            except ValueError as error:
                shown = "" if each.metadata["metavar"] == "KEY" else f" {one}"
                raise SetupError(f"{flag_name(each.name)}{shown}: {error}") from None


def _check_value(settings: Any, value: Any, metavar: str | None, **rules: Any) -> None:
    if "choices" in rules and value not in rules["choices"]:
        raise ValueError(f"choose one of {', '.join(rules['choices'])}")
    most = rules.get("most", _INT32_MAX)
    if "least" in rules and not (math.isfinite(value) and rules["least"] <= value <= most):
        raise ValueError(f"must be between {rules['least']} and {most:,}")
    if "needs" in rules and not getattr(settings, rules["needs"]):
        raise ValueError(f"it needs {flag_name(rules['needs'])} too")
    if metavar == "KEY" and not re.fullmatch(r"[!-~]+", value):
        raise ValueError("a key is printable ASCII without spaces")
    if metavar == "ORIGIN" and not _ORIGIN.fullmatch(value):
        raise ValueError("write an origin as SCHEME://HOST[:PORT], such as http://localhost:3000, or *")
    if metavar == "HOST:PORT":
        host, _ = split_address(value)
        key = rules.get("key")
        if key and not (is_loopback(host) or getattr(settings, key) or settings.trust_network):
            raise ValueError(f"a port beyond loopback needs {flag_name(key)} or --trust-network")
