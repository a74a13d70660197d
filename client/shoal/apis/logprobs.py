"""Log-probabilities in OpenAI's two shapes: the chat's, and the older one of completions.

They are written out a slice at a time, since as Python objects they take 20 times the memory.
"""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from shoal.apis.fields import Json, encode
from shoal.v1 import inference_pb2 as pb

Slices = Sequence[bytes | bytearray]  # each is a serialized Logprobs

_LEAST = -9999.0  # JSON has no infinity.


def chat_logprobs(slices: Slices) -> Iterator[str]:
    """JSON text, in pieces."""

    def entry(detail: pb.TokenDetail) -> Json:
        return {"token": _spelling(detail.piece), "logprob": _value(detail), "bytes": list(detail.piece)}

    yield '{"content":'
    yield from _array(
        [entry(each) | {"top_logprobs": [entry(other) for other in each.alternatives]} for each in details]
        for details in map(_details, slices)
    )
    yield ',"refusal":null}'


class TextLogprobs:
    """Those of one choice, which remembers how far into the text it is."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._columns = _no_columns()
        self._prompt_tops: Iterable[list[Json | None]] = ()

    def echo(self, text: str, pieces: Sequence[bytes], slices: Slices) -> None:
        """Puts the prompt's scores before those of the next `write`."""
        self._prompt_tops = self._add_prompt(text, pieces, slices)

    def write(self, slices: Slices) -> Iterator[str]:
        """JSON text, in pieces. The large column goes first, and the others fill up meanwhile."""
        yield '{"top_logprobs":'
        yield from _array(chain(self._prompt_tops, map(self._add, slices)))
        columns, self._columns = self._columns, _no_columns()
        yield "," + encode(columns)[1:]

    def _add_prompt(self, text: str, pieces: Sequence[bytes], slices: Slices) -> Iterator[list[Json | None]]:
        """The first token has no score. What the tokenizer put before the text, such as BOS, has no width."""
        self._offset = len(text) - len(b"".join(pieces).decode(errors="replace"))
        self._add_token(pieces[0], None)
        yield [None]
        yield from map(self._add, slices)
        self._offset = len(text)

    def _add(self, serialized: bytes | bytearray) -> list[Json | None]:
        """Returns each token's entry of `top_logprobs`."""
        tops: list[Json | None] = []
        for each in _details(serialized):
            self._add_token(each.piece, _value(each))
            tops.append({_spelling(other.piece): _value(other) for other in (*each.alternatives, each)})
        return tops

    def _add_token(self, piece: bytes, logprob: float | None) -> None:
        row = (_spelling(piece), logprob, max(0, self._offset))
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._decoder.decode(piece))


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "text_offset": []}


def _details(serialized: bytes | bytearray) -> Sequence[pb.TokenDetail]:
    return pb.Logprobs.FromString(bytes(serialized)).details


def _array(slices: Iterable[Sequence[object]]) -> Iterator[str]:
    """The JSON text of one array that holds the items of all the slices."""
    yield "["
    for number, items in enumerate(filter(None, slices)):
        yield ("," if number else "") + encode(items)[1:-1]
    yield "]"


def _value(detail: pb.TokenDetail) -> float:
    return max(_LEAST, detail.logprob)


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
