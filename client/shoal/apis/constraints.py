"""The fields that ask for structured output: OpenAI's, vLLM's old and new ones, and Shoal's own."""

from typing import Annotated, Any

from pydantic import Field

from shoal.apis.fields import Array, BadField, BodyModel, ObjectText, Text, Unsupported, by_type
from shoal.apis.json_text import encode
from shoal.v1 import inference_pb2 as pb

_ANY_OBJECT = '{"type": "object"}'
_WHITESPACE = Unsupported('for no whitespace, give the schema "x-guidance": {"whitespace_flexible": false}')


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

    json_schema: ObjectText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Text | None = None
    choice: Array[Text] | None = None
    grammar: Text | None = None
    structural_tag: ObjectText | None = None


class ConstraintFields(BodyModel):
    """The constraint fields of a chat completion or a text completion."""

    unused = frozenset({"guided_decoding_backend"})
    unsupported = {"guided_whitespace_pattern": _WHITESPACE}

    response_format: Annotated[TextFormat, by_type(_RESPONSE_FORMATS, default="text")] | None = None
    structured_outputs: _StructuredOutputs | None = None
    json_schema: ObjectText | None = None
    regex: Text | None = None
    grammar: Text | None = None
    structural_tag: ObjectText | None = None
    guided_json: ObjectText | None = None
    guided_regex: Text | None = None
    guided_choice: Array[Text] | None = None
    guided_grammar: Text | None = None

    def constraint(self) -> tuple[str, pb.Constraint] | None:
        """The name of the field that gives a constraint, and that constraint. Two are refused."""
        given: list[tuple[str, pb.Constraint]] = []
        if self.response_format and (constraint := self.response_format.constraint()) is not None:
            given.append(("response_format", constraint))
        for param, kind, source in self._sources():
            if source is not None:
                fields: dict[str, Any] = {kind: {"texts": source} if kind == "choices" else source}
                given.append((param, pb.Constraint(**fields)))
        if len(given) > 1:
            raise BadField(given[1][0], f"cannot go with {given[0][0]}: give one constraint")
        return given[0] if given else None

    def _sources(self) -> list[tuple[str, str, object]]:
        """Each field's name, the kind of constraint that it holds, and its value."""
        sources: list[tuple[str, str, object]] = [
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("grammar", "ebnf", self.grammar),
            ("structural_tag", "structural_tag", self.structural_tag),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "ebnf", self.guided_grammar),
        ]
        if outputs := self.structured_outputs:
            any_object = _ANY_OBJECT if outputs.json_object else None
            sources += [
                ("structured_outputs.json", "json_schema", outputs.json_schema),
                ("structured_outputs.json_object", "json_schema", any_object),
                ("structured_outputs.regex", "regex", outputs.regex),
                ("structured_outputs.choice", "choices", outputs.choice),
                ("structured_outputs.grammar", "ebnf", outputs.grammar),
                ("structured_outputs.structural_tag", "structural_tag", outputs.structural_tag),
            ]
        return sources
