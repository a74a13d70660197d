"""Separates the reasoning with which a reply opens from the answer after it."""

from enum import Enum, auto

from shoal.tokenizer.chat.tool_formats import END_THINK, THINK, partial_marker


class _Section(Enum):
    START = auto()
    REASONING = auto()
    GAP = auto()  # the whitespace after the end marker
    ANSWER = auto()


class ReasoningReader:
    def __init__(self, begun: bool, trims_answer: bool, exact: bool = False) -> None:
        """With `begun`, all is reasoning up to the end marker, whether or not the reply opens it.

        With `exact`, no whitespace may precede the start marker, which is how a worker's grammar reads it.
        """
        self._begun = begun
        self._exact = exact
        self._trims_answer = trims_answer
        self._section = _Section.START
        self._space: list[str] = []
        self._held = ""
        self.was_inside = begun

    @property
    def inside(self) -> bool:
        """Whether the text that comes next is reasoning."""
        return self._section is _Section.REASONING or (self._section is _Section.START and self._begun)

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Returns reasoning and answer."""
        text, self._held = self._held + text, ""
        thought = ""
        if self._section is _Section.START:
            text = self._open(text, final)
        self.was_inside = self.inside
        if self._section is _Section.REASONING:
            thought, marker, text = text.partition(END_THINK)
            if marker:
                self._section = _Section.GAP if self._trims_answer else _Section.ANSWER
            elif not final:
                thought, self._held = partial_marker(thought, END_THINK)
        if self._section is _Section.GAP:
            text = text.lstrip()
            if text:
                self._section = _Section.ANSWER
        return thought, text

    def _open(self, text: str, final: bool) -> str:
        rest = text if self._exact else text.lstrip()
        self._space.append(text[: len(text) - len(rest)])
        if rest.startswith(THINK):
            self._section = _Section.REASONING
            return rest.removeprefix(THINK)
        if THINK.startswith(rest) and not final:
            self._held = rest
            return ""
        self._section = _Section.REASONING if self._begun else _Section.ANSWER
        return "".join(self._space) + rest
