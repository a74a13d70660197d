import json
import re

import pytest

from shoal.common.constraints import MAX_CHARACTERS, MAX_CHOICES, MAX_NESTING, check_constraint
from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb


def nested(levels):
    return pb.Constraint(json_schema='{"items":' * (levels - 1) + "{}" + "}" * (levels - 1))


def tag(triggers=("<f",), structure=(), **others):
    structures = [{"begin": "<f=a>", "schema": {}, "end": "</f>"} | dict(structure)]
    return pb.Constraint(structural_tag=json.dumps({"structures": structures, "triggers": triggers} | others))


@pytest.mark.parametrize(
    "constraint",
    [
        pb.Constraint(json_schema='\ufeff{\r\n"type": "object"\r\n}\r\n'),
        pb.Constraint(json_schema="true"),
        pb.Constraint(regex=" " * MAX_CHARACTERS),
        pb.Constraint(choices=pb.Choices(texts=["", "a"])),
        nested(MAX_NESTING),
        tag(type="structural_tag"),
    ],
)
def test_good_constraints_pass(constraint):
    check_constraint(constraint)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (pb.Constraint(after_reasoning=True), "constraint has no kind"),
        (pb.Constraint(json_schema="{'type': 1}"), "constraint.json_schema is not valid JSON"),
        (pb.Constraint(json_schema='{"maximum": NaN}'), "not valid JSON"),
        (pb.Constraint(json_schema='{"maximum": 1e999}'), "not valid JSON"),
        (pb.Constraint(json_schema='{"const": "\\ud800"}'), "surrogate"),
        (pb.Constraint(json_schema="[]"), "must be a JSON Schema"),
        (nested(MAX_NESTING + 1), "limit of 100 levels"),
        (nested(50_000), "limit of 100 levels"),
        (pb.Constraint(regex=""), "constraint.regex is empty"),
        (pb.Constraint(ebnf="\n"), "constraint.ebnf is empty"),
        (pb.Constraint(ebnf="a" * (MAX_CHARACTERS + 1)), "the limit is 524,288"),
        (pb.Constraint(choices=pb.Choices()), "constraint.choices has 0 texts"),
        (pb.Constraint(choices=pb.Choices(texts=["a"] * (MAX_CHOICES + 1))), "10,001 texts"),
        (tag(format={}), 'must have just "structures" and "triggers"'),
        (tag(structures=[]), "structures must be a list"),
        (tag(triggers=[""]), "not empty"),
        (tag(triggers=["<g"]), "starts with 0 of the triggers"),
        (tag(triggers=["<", "<f"]), "starts with 2 of the triggers"),
        (tag(triggers=["<f", "<g"]), "no structure begins with the trigger '<g'"),
        (tag(structure={"end": 1}), "must be strings"),
        (tag(structure={"schema": "{}"}), "structures[0].schema must be a JSON Schema"),
    ],
)
def test_bad_constraints_are_refused_by_name(constraint, message):
    with pytest.raises(RequestError, match=re.escape(message)) as refusal:
        check_constraint(constraint)
    assert refusal.value.code == Code.INVALID_ARGUMENT
