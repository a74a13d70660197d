"""Random schemas against the jsonschema package, which reads each one as the caller wrote it."""

import json
import random

import jsonschema
import pytest

from shoal.worker.grammar.schemas import probes
from shoal.worker.grammar.schemas.property_order import with_free_order
from shoal.worker.grammar.schemas.reading import Schema
from shoal.worker.grammar.schemas.rewriting import Rewriting, Simplification
from shoal.worker.grammar.schemas.validation import Validator

pytestmark = pytest.mark.slow

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, -1, 0, 1, 2, 0.5, 2.5, "", "a", "b", "ab", "aa", "a.b", "ba1"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^(?!a)", "^(?=.*b)a", "^(?!.*aa).+$", "^(?![ab]*$)", "a(?!b)", r"(a)\1", r"\bb"]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice(SCALARS)


def random_schema(rng, depth, refers=True):
    def child():
        return random_schema(rng, depth - 1, refers) if rng.random() < 0.9 else rng.random() < 0.5

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2), "object"]),
        "const": lambda: rng.choice(SCALARS),
        "enum": lambda: rng.sample(SCALARS, 3),
        "required": names,
        "pattern": lambda: rng.choice(PATTERNS),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(NAMES): names()},
    }
    for bound in ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"):
        makers[bound] = lambda: rng.randrange(3)
    makers["minProperties"] = makers["maxProperties"] = makers["minItems"]
    if refers:
        makers["$ref"] = lambda: "#/$defs/shared"
    nested = {
        **dict.fromkeys(["not", "items", "contains", "additionalProperties", "propertyNames"], child),
        **dict.fromkeys(["if", "unevaluatedProperties", "unevaluatedItems"], child),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [child(), child()]),
        **dict.fromkeys(["properties", "dependentSchemas"], lambda: {name: child() for name in names()}),
        "patternProperties": lambda: {rng.choice(PATTERNS[:3]): child()},
    }
    schema = {}
    for _ in range(rng.randint(1, 3)):
        source = nested if depth and rng.random() < 0.6 else makers
        keyword = rng.choice(list(source))
        schema[keyword] = source[keyword]()
    if "uniqueItems" in schema and rng.random() < 0.7:
        schema["items"] = random_schema(rng, 0, refers) | {"enum": rng.sample(SCALARS, 3)}
    return schema | (
        {key: child() for key in ("then", "else") if rng.random() < 0.7} if "if" in schema else {}
    )


def check_one(seed):
    rng = random.Random(seed)
    written = random_schema(rng, 2) | {"$defs": {"shared": random_schema(rng, 1, refers=False)}}
    reference, schema = jsonschema.Draft202012Validator(written), Schema(written)
    values = [
        (value, reference.is_valid(value)) for value in SCALARS + [random_value(rng) for _ in range(40)]
    ]

    validator = Validator(schema)
    for value, valid in values:
        assert (validator.fault_in(json.dumps(value).encode()) is None) == valid, (written, value)
    for level in Simplification:
        rewriting = Rewriting(schema, level)
        if rewriting.sufficient and not (matcher := probes.matcher_for(rewriting.document)).is_error():
            for value, valid in values:
                assert valid or not probes.accepts(matcher, value), (written, level, value)
            if not (freed := probes.matcher_for(with_free_order(rewriting.document))).is_error():
                for value, valid in values:
                    in_order, in_any_order = probes.accepts(matcher, value), probes.accepts(freed, value)
                    assert in_order <= in_any_order <= valid, (written, level, value)


@pytest.mark.parametrize("first_seed", [0, 1000, 2000])
def test_an_invalid_document_passes_neither_the_check_nor_a_grammar_without_one(first_seed):
    for seed in range(first_seed, first_seed + 100):
        check_one(seed)
