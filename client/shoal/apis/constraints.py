"""The fields that ask for structured output: OpenAI's, vLLM's old and new ones, and Shoal's own."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from shoal.apis.fields import Array, BadField, BodyModel, ObjectText, Text, Unsupported, by_type
from shoal.apis.json_text import encode
from shoal.v1 import inference_pb2 as pb

_ANY_OBJECT = '{"type": "object"}'
_WHITESPACE = Unsupported('for no whitespace, give the schema "x-guidance": {"whitespace_flexible": false}')

# A field of one of these types holds a `pb.Constraint` once it has been validated.
_Schema = Annotated[ObjectText, AfterValidator(lambda text: pb.Constraint(json_schema=text))]
_AnyObject = Annotated[bool, AfterValidator(lambda wanted: wanted and pb.Constraint(json_schema=_ANY_OBJECT))]
_Regex = Annotated[Text, AfterValidator(lambda text: pb.Constraint(regex=text))]
_Choices = Annotated[Array[Text], AfterValidator(lambda texts: pb.Constraint(choices={"texts": texts}))]
_Grammar = Annotated[Text, AfterValidator(lambda text: pb.Constraint(ebnf=text))]
_Tag = Annotated[ObjectText, AfterValidator(lambda text: pb.Constraint(structural_tag=text))]


class TextFormat(BodyModel):
    def constraint(self) -> pb.Constraint | None:
        return None


class ObjectFormat(TextFormat):
    def constraint(self) -> pb.Constraint:
        return pb.Constraint(json_schema=_ANY_OBJECT)


class SchemaFormat(TextFormat):
    unused = frozenset({"name", "description", "strict"})

    source: ObjectText = Field(alias="schema")

    def constraint(self) -> pb.Constraint:
        return pb.Constraint(json_schema=self.source)


class _NestedSchemaFormat(TextFormat):
    json_schema: SchemaFormat = Field(default={}, validate_default=True)  # So that the error names "schema".

    def constraint(self) -> pb.Constraint:
        return self.json_schema.constraint()


class _StructuralTagFormat(TextFormat):
    structures: list[Any]
    triggers: list[Any]

    def constraint(self) -> pb.Constraint:
        tag = encode(vars(self)).encode(errors="backslashreplace")  # The server refuses a lone surrogate.
        return pb.Constraint(structural_tag=tag.decode())


_RESPONSE_FORMATS = {
    "text": TextFormat,
    "json_object": ObjectFormat,
    "json_schema": _NestedSchemaFormat,
    "structural_tag": _StructuralTagFormat,
}


class _StructuredOutputs(BodyModel):
    unused = frozenset({"disable_fallback"})
    unsupported = {
        "whitespace_pattern": _WHITESPACE,
        "disable_any_whitespace": _WHITESPACE._replace(neutral=False),
        "disable_additional_properties": Unsupported("set additionalProperties in the schema", False),
    }

    json_schema: _Schema | None = Field(None, alias="json")
    json_object: _AnyObject = False
    regex: _Regex | None = None
    choice: _Choices | None = None
    grammar: _Grammar | None = None
    structural_tag: _Tag | None = None


class ConstraintFields(BodyModel):
    """The constraint fields of a chat completion or a text completion."""

    unused = frozenset({"guided_decoding_backend"})
    unsupported = {"guided_whitespace_pattern": _WHITESPACE}

    response_format: Annotated[TextFormat, by_type(_RESPONSE_FORMATS, default="text")] | None = None
    structured_outputs: _StructuredOutputs | None = None
    json_schema: _Schema | None = None
    regex: _Regex | None = None
    grammar: _Grammar | None = None
    structural_tag: _Tag | None = None
    guided_json: _Schema | None = None
    guided_regex: _Regex | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Grammar | None = None

    def constraint(self) -> tuple[str, pb.Constraint] | None:
        """The name of the field that gives a constraint, and that constraint. Two are refused."""
        values = vars(self) | {"response_format": self.response_format and self.response_format.constraint()}
        if outputs := self.structured_outputs:
            for name, field in _StructuredOutputs.model_fields.items():
                values[f"structured_outputs.{field.alias or name}"] = getattr(outputs, name)
        given = [(name, value) for name, value in values.items() if isinstance(value, pb.Constraint)]
        if len(given) > 1:
            raise BadField(given[1][0], f"cannot go with {given[0][0]}: give one constraint")
        return given[0] if given else None
