"""One schema in a grammar: how much of its schema the grammar enforces, and what becomes of the rest."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shoal.common.call_syntax.arguments import arguments_as_json
from shoal.common.call_syntax.notations import Notation
from shoal.common.call_syntax.value_types import argument_types
from shoal.worker.grammar.schemas import probes
from shoal.worker.grammar.schemas.nodes import Json, Place
from shoal.worker.grammar.schemas.notation_grammar import NotationGrammar
from shoal.worker.grammar.schemas.property_order import with_free_order
from shoal.worker.grammar.schemas.reading import Schema
from shoal.worker.grammar.schemas.rewriting import Rewriting, Simplification
from shoal.worker.grammar.schemas.validation import Validator

_SOME_WHITESPACE: Json = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_NO_WHITESPACE: Json = {"whitespace_flexible": False}
# With \u, a key could be a second spelling of a listed key, and so evade that key's schema.
_STRICT_ESCAPES: Json = {"json_allowed_escapes": 'nrbtf"\\'}
# Some models write every accent in a call as \u, and would garble their text if that were forbidden.
_LENIENT_ESCAPES: Json = {"json_allow_general_unicode_escapes": True}
_WHOLE_SCHEMA = Place("the whole schema", "#")


class DocumentCheck(NamedTuple):
    """What a finished document must pass."""

    validator: Validator
    subject: str  # what to call the document in an error
    as_json: Callable[[str], str] | None = None  # converts a document that is in another notation


class EmbeddedSchema:
    """Raises ValueError for a strict schema that cannot be enforced.

    Only in a grammar `for_tools` may a schema's `x-guidance` mark it as lenient, or name its tool.
    """

    def __init__(self, document: Json, for_tools: bool) -> None:
        guidance = document.get("x-guidance")
        guidance = guidance if isinstance(guidance, dict) else {}
        self.lenient = for_tools and guidance.get("lenient") is True
        name = guidance.get("tool") if for_tools else None
        self._tool = f"tool {json.dumps(name[:64], ensure_ascii=False)}" if isinstance(name, str) else ""
        whitespace = _NO_WHITESPACE if guidance.get("whitespace_flexible") is False else _SOME_WHITESPACE
        self._options = whitespace | (_LENIENT_ESCAPES if self.lenient else _STRICT_ESCAPES)
        self.fails_alone = False  # True once the schema has failed to compile by itself.
        self._document = document
        self._schema: Schema | None = None
        self._rewriting: Rewriting | None = None  # If None, the grammar allows any object.
        self._free_order = False  # whether optional properties may come in any order
        if not self.lenient:
            self._schema = Schema(document)
            self._rewriting = Rewriting(self._schema, Simplification.NONE)

    @property
    def directive(self) -> str:
        return self._json_directive(self._rewritten)

    @property
    def unenforced(self) -> list[str]:
        """The keywords that neither the grammar nor a check enforces."""
        if not self.lenient:
            return []
        schema, rewriting = self._schema, self._rewriting
        places = [*schema.left_out, *self._gaps(rewriting)] if schema and rewriting else [_WHOLE_SCHEMA]
        return [f"{self._tool or 'a tool'}: {place}" for place in places]

    def check(self) -> DocumentCheck | None:
        """The check that a finished document needs, or None if the grammar is enough."""
        if self.lenient or not (self._schema and self._rewriting) or self._rewriting.sufficient:
            return None
        return DocumentCheck(Validator(self._schema), self._subject)

    def loosen_until_it_compiles(self) -> bool:
        """Returns success. On failure a lenient schema allows any object, and a strict one is refused."""
        refused = None
        with suppress(ValueError, RecursionError):
            self._schema = self._schema or Schema(self._document, lenient=True)
            for level in Simplification:
                self._rewriting = Rewriting(self._schema, level)
                if self._rewriting.document != refused and self._compiles_in_some_order():
                    return True
                refused = self._rewriting.document
        if self.lenient:
            self.abandon()
        self.fails_alone = not self.lenient
        return False

    def abandon(self) -> None:
        """Stops enforcing a lenient schema: the grammar allows any object in its place."""
        self._rewriting = None

    def with_callers_paths(self, reason: str) -> str:
        """llguidance's reason, with the generated names of `$ref` targets replaced by the caller's paths."""
        paths = {name: node.path for name, node in self._schema.definitions.items()} if self._schema else {}
        return re.sub(r"#/\$defs/(ref\d+)", lambda found: paths.get(found[1], found[0]), reason)

    def _compiles_in_some_order(self) -> bool:
        """Free order is for lenient schemas only, since it lets a name come twice."""
        for free_order in (True, False) if self.lenient else (False,):
            self._free_order = free_order
            if probes.compiles(self._for_llguidance(self._rewritten)):
                return True
        return False

    @property
    def _subject(self) -> str:
        return f"the call to {self._tool}" if self._tool else "the answer"

    @property
    def _rewritten(self) -> Json:
        return self._rewriting.document if self._rewriting else {"type": "object"}

    def _gaps(self, rewriting: Rewriting) -> list[Place]:
        return list(rewriting.gaps)

    def _for_llguidance(self, document: Json) -> Json:
        return (with_free_order(document) if self._free_order else document) | {"x-guidance": self._options}

    def _json_directive(self, document: Json) -> str:
        schema = self._for_llguidance(document)
        return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


class EmbeddedArguments(EmbeddedSchema):
    """The schema of a tool whose arguments are in a notation other than JSON."""

    def __init__(self, document: Json, notation: Notation, special: Mapping[str, int]) -> None:
        super().__init__(document, for_tools=True)
        self._notation, self._special = notation, special

    @property
    def directive(self) -> str:
        return f"%lark {{\n{self._grammar(self._special).text}\n}}"

    def check(self) -> DocumentCheck | None:
        """A strict call is always checked, since a grammar cannot see which type an untyped value gets."""
        if self.lenient or not self._schema:
            return None
        as_json = partial(arguments_as_json, notation=self._notation, types=argument_types(self._document))
        return DocumentCheck(Validator(self._schema), self._subject, as_json)

    def _compiles_in_some_order(self) -> bool:
        """The schema is tried as JSON too, where llguidance proves that a `oneOf` is only an `anyOf`."""
        return super()._compiles_in_some_order() and probes.lark_compiles(self._grammar(special={}).text)

    def _gaps(self, rewriting: Rewriting) -> list[Place]:
        return [*rewriting.gaps, *self._grammar(special={}).gaps]

    def _grammar(self, special: Mapping[str, int]) -> NotationGrammar:
        try:
            return NotationGrammar(self._rewritten, self._notation, special, self._json_directive)
        except ValueError as error:
            raise ValueError(f"{error}, in {self._subject}") from None
