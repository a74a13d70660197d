"""Log-probabilities in three shapes: the chat's, the older one of completions, and vLLM's for prompts.

They are written out a slice at a time, since as Python objects they would take 20 times the memory.
"""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from shoal.apis.json_text import Json, array_text, encode
from shoal.apis.reply import Slices
from shoal.v1 import inference_pb2 as pb

_LEAST = -9999.0  # JSON has no infinity.


def chat_logprobs(slices: Slices, by_id: bool) -> Iterator[str]:
    """JSON text, in pieces. `by_id` names each token by its id instead of its text."""

    def entry(detail: pb.TokenDetail) -> Json:
        token = _name(detail.token_id, detail.piece, by_id)
        return {"token": token, "logprob": _value(detail), "bytes": list(detail.piece)}

    yield '{"content":'
    yield from array_text(
        [entry(each) | {"top_logprobs": [entry(other) for other in each.alternatives]} for each in details]
        for details in map(_details, slices)
    )
    yield ',"refusal":null}'


def prompt_logprobs(slices: Slices) -> Iterator[str]:
    """JSON text, in pieces. The first token has no score, and a token outside the top k has no rank."""

    def entry(detail: pb.TokenDetail, rank: int | None) -> Json:
        return {"logprob": _value(detail), "rank": rank, "decoded_token": _spelling(detail.piece)}

    def position(detail: pb.TokenDetail) -> Json:
        likeliest = {
            str(each.token_id): entry(each, rank) for rank, each in enumerate(detail.alternatives, 1)
        }
        return {str(detail.token_id): entry(detail, None)} | likeliest

    scored: Iterator[list[Json | None]] = (list(map(position, _details(each))) for each in slices)
    return array_text(chain([[None]], scored))


class TextLogprobs:
    """Writes the log-probabilities of one choice of a text completion, and tracks their text offsets."""

    def __init__(self, by_id: bool) -> None:
        self._by_id = by_id
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._columns = _no_columns()
        self._prompt_tops: Iterable[list[Json | None]] = ()

    def echo(self, text: str, first_id: int, pieces: Sequence[bytes], slices: Slices) -> None:
        """Puts the prompt's scores before those of the next `write`."""
        self._prompt_tops = self._add_prompt(text, first_id, pieces, slices)

    def write(self, slices: Slices) -> Iterator[str]:
        """JSON text, in pieces. The large column goes first, and the others fill up meanwhile."""
        yield '{"top_logprobs":'
        yield from array_text(chain(self._prompt_tops, map(self._add, slices)))
        columns, self._columns = self._columns, _no_columns()
        yield "," + encode(columns)[1:]

    def _add_prompt(
        self, text: str, first_id: int, pieces: Sequence[bytes], slices: Slices
    ) -> Iterator[list[Json | None]]:
        """The first token has no score. A token that the tokenizer added, such as BOS, takes up no text."""
        self._offset = len(text) - len(b"".join(pieces).decode(errors="replace"))
        self._add_token(first_id, pieces[0], None)
        yield [None]
        yield from map(self._add, slices)
        self._offset = len(text)

    def _add(self, serialized: bytes | bytearray) -> list[Json | None]:
        """Returns each token's entry of `top_logprobs`."""
        tops: list[Json | None] = []
        for each in _details(serialized):
            self._add_token(each.token_id, each.piece, _value(each))
            likeliest = (*each.alternatives, each)
            tops.append({_name(it.token_id, it.piece, self._by_id): _value(it) for it in likeliest})
        return tops

    def _add_token(self, token_id: int, piece: bytes, logprob: float | None) -> None:
        row = (_name(token_id, piece, self._by_id), logprob, max(0, self._offset))
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._decoder.decode(piece))


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "text_offset": []}


def _details(serialized: bytes | bytearray) -> Sequence[pb.TokenDetail]:
    return pb.Logprobs.FromString(bytes(serialized)).details


def _value(detail: pb.TokenDetail) -> float:
    return max(_LEAST, detail.logprob)


def _name(token_id: int, piece: bytes, by_id: bool) -> str:
    return f"token_id:{token_id}" if by_id else _spelling(piece)


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
