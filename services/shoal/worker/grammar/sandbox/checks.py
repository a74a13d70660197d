"""Validates each JSON document in an output as it is completed.

A schema that the grammar enforces only in part is put in a capture, so llguidance says where its text ends.
llguidance may say so a few tokens early, once the grammar forces all the rest.
"""

from collections.abc import Mapping

from llguidance import LLMatcher

from shoal.common.call_syntax.scanner import MalformedError
from shoal.common.errors import Code, RequestError
from shoal.worker.grammar.budgets import too_costly_midway
from shoal.worker.grammar.messages import SCHEMA_MISMATCH
from shoal.worker.grammar.schemas.embedded import DocumentCheck
from shoal.worker.grammar.schemas.nodes import Place


class DocumentChecker:
    """Checks one sequence's documents. A shallow copy is independent of the original."""

    def __init__(self, checks: Mapping[str, DocumentCheck]) -> None:
        self._checks = checks  # by the name of the capture
        self._passed = 0  # how many of the matcher's captures have passed; llguidance only appends to them

    def check(self, matcher: LLMatcher) -> None:
        """Raises RequestError if a document that was completed since the last call breaks its schema."""
        captures = matcher.get_captures()
        if error := self._first_mismatch(captures):
            raise error
        self._passed = len(captures)

    def mismatch_on_stopping(self, matcher: LLMatcher, stop: int) -> RequestError | None:
        """The error that stopping here would bring. A bare number is complete only once a token follows."""
        ahead = matcher.deep_copy()
        ahead.consume_token(stop)
        return self._first_mismatch(ahead.get_captures())

    def _first_mismatch(self, captures: list[tuple[str, bytes]]) -> RequestError | None:
        for name, text in captures[self._passed :]:
            if (check := self._checks.get(name)) is None:
                continue
            try:
                document = check.as_json(text.decode()).encode() if check.as_json else text
                place = check.validator.fault_in(document)
            except MalformedError:
                place = Place("type", "#")
            except RecursionError:
                raise too_costly_midway("checking it against its schema nests too deeply") from None
            if place:  # Errors are logged, so the message has no part of the document.
                advice = "try another seed, or ask for it in the prompt"
                message = f"{check.subject} breaks {place}, which is checked only at the end; {advice}"
                return RequestError(Code.FAILED_PRECONDITION, message, reason=SCHEMA_MISMATCH)
        return None
