"""What a string's `format` asks of the grammar.

A format that is in none of these tables, such as "path" or "password", only describes its string. JSON Schema
has validators pass over formats that they do not know.
"""

from shoal.worker.grammar.schemas.nodes import LEFT_OUT, Json, Substitute

# llguidance's formats let through the year 0000, 29 February in any year and a 60th second in any minute.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"

# The formats that llguidance knows, each with the extra conditions that make it exact.
BUILT_IN: dict[str, list[Json]] = {
    "date": [{"pattern": f"^{_DATE}$"}],
    "time": [{"pattern": "^..:..:[0-5]"}],
    "date-time": [{"pattern": f"^{_DATE}...:..:[0-5]"}],
    "hostname": [{"maxLength": 253}],
    **{name: [] for name in ("duration", "email", "ipv4", "ipv6", "uri", "uuid")},
}

# The formats that `propertyNames` can enforce. llguidance takes only a single pattern for a name.
NAME_PATTERNS = {"uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$", "date": f"^{_DATE}$"}

_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
# The built-in formats that can be enforced on a string outside JSON, where llguidance knows no formats.
PATTERNS = NAME_PATTERNS | {"time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}

_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=@/?-]|%[0-9A-Fa-f]{2})"
_RELATIVE_URI = f"^{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?$"
_URI_REFERENCE: Json = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]}
_POINTER = "(/([^~/]|~[01])*)*"

# The standard's other formats. Those that allow more than ASCII are limited to their ASCII forms.
_STANDARD: dict[str, Json] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": {"pattern": r"^([A-Za-z0-9._~!#$&()*+,:;=@/?-]|\{[+#./;?&]?\w+(,\w+)*\})*$"},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
}

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4_WITH_PREFIX: Json = {"pattern": rf"^{_OCTET}(\.{_OCTET}){{3}}/(3[0-2]|[12]?[0-9])$"}
_BASE64: Json = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}


def _ipv4_network(prefix: int) -> str:
    """A pattern for the networks with this length of prefix, in whose addresses all later bits are 0."""
    kept_bits = [min(8, max(0, prefix - start)) for start in (0, 8, 16, 24)]
    octets = ["|".join(map(str, range(0, 256, 256 >> bits))) if bits < 8 else _OCTET for bits in kept_bits]
    return r"\.".join(f"({octet})" for octet in octets) + f"/{prefix}"


# Formats of pydantic and OpenAPI. No validator of schemas checks them, but the caller's parser will.
_CUSTOMARY: dict[str, Json] = {
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "ipv4interface": _IPV4_WITH_PREFIX,
    "ipv4network": {"pattern": f"^({'|'.join(map(_ipv4_network, range(33)))})$"},
    "base64": _BASE64,
    "byte": _BASE64,
    "fraction": {"pattern": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$"},
}


def substitute_format(schema: Json) -> Substitute | None:
    if (name := schema["format"]) in BUILT_IN:
        return None
    if name == "regex":
        return LEFT_OUT
    if schema.keys() & {"pattern", "enum", "const"}:  # The schema spells out what it means by the format.
        return Substitute([], sufficient=name not in _STANDARD)
    condition = _STANDARD.get(name) or _CUSTOMARY.get(name)
    return Substitute([condition] if condition else [])


def definition_of(name: str) -> Json | None:
    """A schema in llguidance's keywords for the strings of a standard format."""
    return {"format": name, "allOf": BUILT_IN[name] or [{}]} if name in BUILT_IN else _STANDARD.get(name)
