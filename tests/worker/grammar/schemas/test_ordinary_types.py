"""The schemas that pydantic and zod write for ordinary types.

zod.json holds what `z.toJSONSchema` of zod 4.6.7 returns, and the pattern for an email that zod 4.1 has.
"""

import ipaddress
import json
from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest

from tests.worker.grammar.walking import as_tools, schema

ZOD = json.loads(Path(__file__).with_name("zod.json").read_text(encoding="utf-8"))
CHECKED_ZOD = {"xor", "record_uuid"}


class Colour(Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    toys: frozenset[Colour]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("annotation", "example"),
    [
        (set[Colour], ["blue", "red"]),
        (set[bool], [False, True]),
        (set[Colour | None], [None, "red"]),
        (set[Literal["a", "b"] | Colour], ["red", "a"]),
        (dict[date, bool], {"2024-02-29": True, "2023-12-31": False}),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (Path, "/tmp/a b"),
        (pydantic.SecretStr, "hunter2"),
        (bytes, "abc"),
        (dict[Literal["a", "b"], int], {"b": 1}),
        (dict[Colour, bool], {"red": True, "blue": False}),
        (dict[UUID, None], {"123e4567-e89b-42d3-a456-426614174000": None}),
        (tuple[int, str], [1, "a"]),
        (int | list[str] | None, ["a"]),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.IPvAnyAddress, "::1"),
        (ipaddress.IPv4Interface, "10.0.0.1/8"),
        (pydantic.Base64Bytes, "YQ=="),
        (Fraction, "1/3"),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "cat", "toys": ["red"]}),
    ],
)
async def test_what_the_grammar_allows_for_a_pydantic_type_parses_as_that_type(smol, annotation, example):
    adapter = pydantic.TypeAdapter(annotation)
    written = adapter.json_schema()
    assert await smol.accepts(schema(written), json.dumps(example))
    for text in await smol.texts(schema(written)):
        jsonschema.validate(json.loads(text), written)
        adapter.validate_json(text)


async def test_a_count_that_is_only_checked_leaves_the_other_fields_in_the_grammar(smol):
    class Order(pydantic.BaseModel):
        sizes: Annotated[dict[Literal["s", "m", "l"], int], pydantic.Field(max_length=2)]
        colours: set[Colour]

    grammar = await smol.grammars.get(as_tools(order=Order.model_json_schema()))
    assert grammar.unenforced == ('tool "order": maxProperties at #/properties/sizes',)


@pytest.mark.parametrize(
    ("limits", "pattern", "example"),
    [
        ({}, r"\d*\.?\d*$", "-12.50"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "1234.56"),
        ({"max_digits": 5}, r"(?:\d{0,5}|(?=[\d.]{1,6}0*$)\d*\.\d*0*$)", "1.2345"),
        (
            {"max_digits": 5, "decimal_places": 2},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            "999.99",
        ),
        ({"max_digits": 2, "decimal_places": 2}, r"(?:\d{0,0}|(?=[\d.]{1,3}0*$)\d{0,0}\.\d{0,2}0*$)", "0.25"),
    ],
)
async def test_the_decimal_patterns_of_pydantic_2_12_need_no_check(smol, limits, pattern, example):
    written = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + pattern}
    assert not (await smol.grammars.get(schema(written))).checks
    assert await smol.accepts(schema(written), json.dumps(example))
    assert not await smol.accepts(schema(written), '"-."')
    for text in await smol.texts(schema(written), count=20):
        jsonschema.validate(json.loads(text), written)
        pydantic.TypeAdapter(Annotated[Decimal, pydantic.Field(**limits)]).validate_json(text)


@pytest.mark.parametrize("name", sorted(ZOD.keys() - CHECKED_ZOD))
async def test_the_grammar_alone_enforces_a_zod_type(smol, name):
    constraint = schema(ZOD[name])
    assert not (await smol.grammars.get(constraint)).checks
    # Python has no \p{...} and divides in floats, and a random walk seldom finds the end of an address.
    if name not in ("emoji", "step", "email", "email_4.1"):
        for text in await smol.texts(constraint, count=4):
            jsonschema.validate(json.loads(text), ZOD[name])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("email", "a.b@example.com", "a..b@example.com"),
        ("email_4.1", "a.b@example.com", "a..b@example.com"),
        ("duration", "P1DT2H", "P1DT"),
        ("hostname", "a.example", "a..example"),
        ("emoji", "🐟", "1"),
        ("partial_record", {"b": 1}, {"c": 1}),
        ("record_min", {"ab": True}, {"a": True}),
        ("record_uuid", {"123e4567-e89b-42d3-a456-426614174000": True}, {"a": True}),
        ("never", {}, {"a": 1}),
        ("xor", 4, 3.5),
    ],
)
async def test_a_zod_type_takes_its_values_and_no_others(smol, name, good, bad):
    assert await smol.accepts(schema(ZOD[name]), json.dumps(good, ensure_ascii=False))
    assert not await smol.accepts(schema(ZOD[name]), json.dumps(bad))
