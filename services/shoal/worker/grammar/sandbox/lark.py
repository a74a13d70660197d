"""Writes every kind of constraint as a Lark grammar, the one form that is compiled.

The grammars that the tokenizer service writes may use two directives that llguidance does not have:
`%arguments` is a schema whose `x-guidance` names a notation other than JSON, and `%constraint` is a caller's
whole constraint, as the JSON of its message.
"""

import json
import re
from collections.abc import Mapping

from google.protobuf import json_format
from llguidance import regex_to_lark

from shoal.common.call_syntax.lark_syntax import lark_string
from shoal.common.call_syntax.markup import markers_in
from shoal.common.call_syntax.notations import NOTATIONS
from shoal.common.constraints import (
    BOM,
    FRAME_HEADER,
    TOOLS_HEADER,
    as_schema,
    check_constraint,
    parse_json,
    parse_schema,
    parse_structures,
)
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.sandbox.gbnf import gbnf_to_lark, is_gbnf
from shoal.worker.grammar.sandbox.structural_tags import structural_tag_to_lark
from shoal.worker.grammar.schemas.embedded import DocumentCheck, EmbeddedArguments, EmbeddedSchema
from shoal.worker.grammar.schemas.nodes import Json

# Strings, comments and regular expressions are matched only so that nothing is found inside them.
_PART = re.compile(
    r"""
        "(?:[^"\\\n]|\\.)*+"? | (?P<comment>//|\#)[^\n]* | /(?:[^/\\]|\\.)*+/?
      | (?P<directive>%json|%llguidance|%regex|%arguments|%constraint)\s*
      | (?P<token><[^<>\s]+>)
      | [\[,]\s*(?P<option>max_tokens|stop|temperature)\s*=
    """,
    re.VERBOSE | re.DOTALL,
)
_HARMLESS_OPTIONS = {"no_forcing", "ignore_once", "allow_initial_skip"}
_CAPTURE_START = "%lark { start[capture="

_Piece = str | EmbeddedSchema


class Lark:
    """`special` gives the ids of the special tokens that a structural tag may name.

    Raises ValueError or RequestError for a constraint that cannot be enforced.
    """

    def __init__(self, constraint: pb.Constraint, special: Mapping[str, int]) -> None:
        # Whether an error should quote the grammar's line. The other kinds become one generated rule.
        self.has_lines = constraint.WhichOneof("kind") in ("ebnf", "structural_tag")
        self.names_tokens = False
        self.outline = ""  # the caller's rules, with TERMINAL for each string, expression and directive
        self.schemas: list[EmbeddedSchema] = []
        self._for_tools = constraint.ebnf.startswith(TOOLS_HEADER)
        self._is_frame = constraint.ebnf.startswith(FRAME_HEADER)
        self._special = special
        self._pieces: list[_Piece]
        match constraint.WhichOneof("kind"):
            case "json_schema":
                schema = parse_schema(constraint.json_schema, "constraint.json_schema")
                self._pieces = ["start: ", self._embed(schema)]
            case "regex":
                self._pieces = [f"start: /{regex_to_lark(constraint.regex.removeprefix(BOM), '')}/"]
            case "choices":
                alternatives = " | ".join(map(lark_string, constraint.choices.texts))
                self._pieces = [f"start: CHOICE\nCHOICE: {alternatives}"]
            case "structural_tag":
                self._split_into_pieces(
                    structural_tag_to_lark(parse_structures(constraint.structural_tag), special)
                )
            case _:
                text = constraint.ebnf.removeprefix(BOM).replace("\r\n", "\n")
                self._split_into_pieces(gbnf_to_lark(text) if is_gbnf(text) else text)

    def write(self) -> tuple[str, dict[str, DocumentCheck]]:
        """The grammar with its schemas as they now stand, and the checks for its captures, by name."""
        texts, checks = [], dict[str, DocumentCheck]()
        for piece in self._pieces:
            if isinstance(piece, str):
                texts.append(piece)
            elif check := piece.check():
                checks[name := f"shoal.checked.{len(checks)}"] = check
                # Only a rule can capture, so the schema is wrapped in a nested grammar of one rule.
                texts.append(f'{_CAPTURE_START}"{name}"]: {piece.directive}\n}}')
            else:
                texts.append(piece.directive)
        return "".join(texts), checks

    def _embed(self, schema: Json) -> EmbeddedSchema:
        self.schemas.append(EmbeddedSchema(schema, self._for_tools))
        return self.schemas[-1]

    def _embed_arguments(self, schema: Json) -> EmbeddedSchema:
        guidance = schema.get("x-guidance")
        notation = NOTATIONS.get(str(guidance.get("notation"))) if isinstance(guidance, dict) else None
        if notation is None:
            raise ValueError("this worker does not know the notation of the arguments")
        self.names_tokens |= not markers_in(*notation.markup).isdisjoint(self._special)
        self.schemas.append(EmbeddedArguments(schema, notation, self._special))
        return self.schemas[-1]

    def _nest(self, message: object) -> list[_Piece]:
        if not isinstance(message, dict):
            raise ValueError("%constraint must be an object")
        check_constraint(constraint := json_format.ParseDict(message, pb.Constraint()))
        inner = Lark(constraint, self._special)
        self.schemas += inner.schemas
        self.names_tokens |= inner.names_tokens
        self.has_lines, self.outline = inner.has_lines, inner.outline
        return ["%lark {\n", *inner._pieces, "\n}"]

    def _split_into_pieces(self, text: str) -> None:
        self._pieces, outline, at = [], [], 0
        while found := _PART.search(text, at):
            if found["option"]:
                raise ValueError(f"the rule option {found['option']} cannot be enforced")
            between = text[at : found.start()]
            pieces, at = self._directive(found, text) if found["directive"] else ([found[0]], found.end())
            self.names_tokens |= bool(found["token"])
            self._pieces += [between, *pieces]
            outline += [between, "" if found["comment"] else " TERMINAL "]
        self._pieces.append(text[at:])
        self.outline = self.outline or "".join([*outline, text[at:]])  # In a frame, the caller's is kept.

    def _directive(self, found: re.Match[str], text: str) -> tuple[list[_Piece], int]:
        """Returns the directive, made safe, and where its JSON ends."""
        name, start = found["directive"], found.end()
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
            value = parse_json(text[start:end], name)
            if name == "%json":
                return [self._embed(as_schema(value, name))], end
            if name == "%arguments" and self._for_tools:
                return [self._embed_arguments(as_schema(value, name))], end
            if name == "%constraint" and self._is_frame:
                return self._nest(value), end
            options = value.keys() if name == "%llguidance" and isinstance(value, dict) else set()
            if unsupported := options - _HARMLESS_OPTIONS:
                raise ValueError(f"the option {min(unsupported)} is not supported")
        except (ValueError, RecursionError, json_format.ParseError) as error:
            line = text[text.rfind("\n", 0, start) + 1 : start].strip()
            raise ValueError(f"{error}, after: {line[:200]}") from None
        return [f"{name} {text[start:end]}"], end


def before_schema(line: str) -> str:
    """A line that `Lark.write` wrote, up to its first schema."""
    return line.partition(_CAPTURE_START)[0].partition("%json")[0].strip()
