"""Log-probabilities in OpenAI's two shapes: the chat's, and the older one of completions."""

import codecs
from collections.abc import Iterable, Sequence

from shoal.openai_format.fields import Json
from shoal.v1 import inference_pb2 as pb

_LEAST = -9999.0  # JSON has no infinity.


def chat_logprobs(details: Iterable[pb.TokenDetail]) -> Json:
    def entry(detail: pb.TokenDetail) -> Json:
        return {"token": _spelling(detail.piece), "logprob": _value(detail), "bytes": list(detail.piece)}

    content = [
        entry(each) | {"top_logprobs": [entry(other) for other in each.alternatives]} for each in details
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Those of one choice, which remembers how far into the text it is."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._columns = _no_columns()

    def add_prompt(self, text: str, pieces: Sequence[bytes], details: Sequence[pb.TokenDetail]) -> None:
        """The first token has no score. What the tokenizer put before the text, such as BOS, has no width."""
        self._offset = len(text) - len(b"".join(pieces).decode(errors="replace"))
        self._add(pieces[0], None, None)
        self.add(details)
        self._offset = len(text)

    def add(self, details: Iterable[pb.TokenDetail]) -> None:
        for each in details:
            top = {_spelling(other.piece): _value(other) for other in (*each.alternatives, each)}
            self._add(each.piece, _value(each), top)

    def take(self) -> Json:
        columns, self._columns = self._columns, _no_columns()
        return columns

    def _add(self, piece: bytes, logprob: float | None, top: Json | None) -> None:
        row = (_spelling(piece), logprob, top, max(0, self._offset))
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._decoder.decode(piece))


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _value(detail: pb.TokenDetail) -> float:
    return max(_LEAST, detail.logprob)


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
