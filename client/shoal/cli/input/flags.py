"""Flags that several of the client commands share."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, CallbackParam, Option

from shoal.cli.input.files import grammar_argument, json_argument

if TYPE_CHECKING:
    from shoal.client import Admin, Client
    from shoal.client.tls import Tls

DEFAULT_ADDRESS = "127.0.0.1:50051"
AsJson = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Give up after this long. Unset: never.")]


def _first_key(flag: CallbackParam, value: str | None) -> str | None:
    """A service's variable may hold several keys. A client command in the same shell sends the first."""
    if value and value == os.environ.get(str(flag.envvar)):
        return next(iter(value.split()), value)
    return value


Key = Annotated[
    str | None, Option(metavar="KEY", help="The key that the server asks for.", callback=_first_key)
]


def _not_empty(value: str | None) -> str | None:
    if value == "":  # It is usually an unset shell variable, and must not mean the default.
        raise BadParameter("it is empty")
    return value


def name_option(flag: str, help: str, metavar: str = "NAME") -> Any:
    """A flag with no environment variable, since SHOAL_MODEL says what the services load."""
    return Option(flag, help=help, metavar=metavar, envvar=[], show_envvar=False, callback=_not_empty)


ModelName = Annotated[
    str | None,
    name_option("--model", "A served name or an adapter's. Unset: the first model that generates."),
]
PoolName = Annotated[
    str | None, name_option("--model", "A pool's own name or a served name. Unset: every pool.", "POOL")
]


@dataclass(frozen=True)
class TlsFlags:
    tls: Annotated[bool, Option("--tls", help="Use TLS, trusting the system's roots.")] = False
    tls_ca: Annotated[str | None, Option(metavar="FILE", help="Use TLS, trusting these roots.")] = None
    tls_name: Annotated[str | None, Option(metavar="NAME", help="The name in the server's certificate.")] = (
        None
    )

    def tls_arguments(self) -> dict[str, Any]:
        return {"tls": self.tls or None, "tls_ca": self.tls_ca, "tls_name": self.tls_name}

    def trust(self) -> "Tls | None":
        from shoal.client.tls import Tls

        return Tls.choose(self.tls or None, self.tls_ca, self.tls_name)


@dataclass(frozen=True)
class InferenceFlags(TlsFlags):
    address: Annotated[str, Option(metavar="HOST:PORT", help="The inference port.")] = DEFAULT_ADDRESS
    api_key: Key = None

    def connect(self, timeout: float | None) -> "Client":
        from shoal.client import Client

        return Client(self.address, api_key=self.api_key, timeout=timeout, **self.tls_arguments())


@dataclass(frozen=True)
class AdminPortFlags(TlsFlags):
    admin_address: Annotated[str, Option(metavar="HOST:PORT", help="The admin port.")] = "127.0.0.1:50052"
    admin_key: Key = None

    def connect(self, timeout: float | None) -> "Admin":
        from shoal.client import Admin

        return Admin(self.admin_address, admin_key=self.admin_key, timeout=timeout, **self.tls_arguments())


@dataclass(frozen=True)
class SamplingFlags:
    """The fields have the names of the Python client's arguments."""

    max_tokens: Annotated[int | None, Option(metavar="N", help="Unset: until the model stops.")] = None
    temperature: Annotated[float | None, Option(metavar="X", help="0 is greedy. Unset: the model's.")] = None
    top_p: Annotated[float | None, Option(metavar="X", help="Keep this much of the probability.")] = None
    top_k: Annotated[int | None, Option(metavar="N", help="Keep this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, Option(metavar="X", help="Drop tokens below this share of the best.")] = (
        None
    )
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same answer.")] = None
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1 discourages.")] = None
    frequency_penalty: Annotated[float | None, Option(metavar="X", help="Taken off for each use.")] = None
    presence_penalty: Annotated[float | None, Option(metavar="X", help="Taken off after any use.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Repeat it.")] = None
    stop_token_ids: Annotated[
        list[int] | None, Option("--stop-token-id", metavar="ID", help="End at this token. Repeat it.")
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False
    min_tokens: Annotated[int | None, Option(metavar="N", help="Do not stop before this many.")] = None
    priority: Annotated[int, Option(metavar="N", help="Higher runs first.")] = 0


@dataclass(frozen=True)
class ConstraintFlags:
    json_schema: Annotated[str | None, Option(metavar="FILE_OR_JSON", help="A JSON Schema to satisfy.")] = (
        None
    )
    regex: Annotated[str | None, Option(metavar="PATTERN", help="A pattern to match in full.")] = None
    ebnf: Annotated[str | None, Option(metavar="FILE_OR_TEXT", help="A GBNF or Lark grammar.")] = None
    structural_tag: Annotated[str | None, Option(metavar="FILE_OR_JSON", help="Tagged structures.")] = None
    choice: Annotated[list[str] | None, Option(metavar="TEXT", help="An allowed answer. Repeat it.")] = None

    def arguments(self) -> dict[str, Any]:
        return {
            "json_schema": json_argument(self.json_schema, "--json-schema"),
            "regex": self.regex,
            "ebnf": grammar_argument(self.ebnf, "--ebnf"),
            "structural_tag": json_argument(self.structural_tag, "--structural-tag"),
            "choices": self.choice,
        }
