"""The running sequences that only feed their last token and draw the next, as arrays that outlast a step.

They are most of a large step, and a GPU would wait for the host if each had a Feed and went through its
`Decoding`. A Feed would give the same result, and a sequence has one whenever more happens to it: a guess,
a grammar, a penalty, a bias, or its first or last token. The arrays are only a copy of what the sequences
hold, so a sequence may leave at any time.
"""

from array import array
from typing import NamedTuple

import numpy as np

from shoal.worker.engine.decoding import Feed
from shoal.worker.engine.draw_columns import DRAW_COLUMNS, DrawColumns, draw_row
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.sequence import NOT_PLAIN, Output, Sequence
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn, Ints


class PlainRows(NamedTuple):
    """The plain decodes of one step."""

    sequences: list[Sequence]
    tokens: list[int]
    positions: Ints
    tables: Ints  # the number of each one's page tables
    pages: Ints  # [sequences, cache groups]: where each row's K and V go
    draws: DrawColumns
    adapter_slots: Ints
    first_draw: int

    def accept(self, drawn: Drawn, outputs: dict[Sequence, Output]) -> list[int]:
        """Adds the tokens to `outputs`, except those that end a sequence. Gives the numbers of those rows."""
        others, tokens = list[int](), drawn.tokens[self.first_draw :]
        for sequence, at, token in zip(self.sequences, (self.positions + 1).tolist(), tokens, strict=True):
            request = sequence.request
            if token in request.stop_ids or token == NO_TOKEN or sequence.ended:
                others.append(self.sequences.index(sequence, others[-1] if others else 0))
                continue
            sequence.tokens[at] = token
            if (output := outputs.get(sequence)) is None:
                outputs[sequence] = Output(
                    request.key, sequence.completion, at - len(request.prompt), [token], [1]
                )
            else:
                output.tokens.append(token)
                output.passes.append(1)
        for draw, score in drawn.scores.items():
            if (row := draw - self.first_draw) >= 0 and row not in others:
                output = outputs[self.sequences[row]]
                output.scores = [*output.scores, score]
        return others

    def feed(self, row: int) -> Feed:
        """As the row would have been without this short cut."""
        start = int(self.positions[row])
        return Feed(
            self.sequences[row], start, array("i", [self.tokens[row]]), range(0), range(start, start + 1)
        )


class PlainDecodes:
    """For each step: `drop_ending`, `at_page_events`, any `add` and `remove`, and then `advance`."""

    def __init__(self, cache: KvCache) -> None:
        self._page_size = size = cache.page_size
        self.sequences: list[Sequence] = []  # Each knows its place here as `plain_row`.
        self._draws = np.zeros(0, DRAW_COLUMNS)
        cache_columns = [("table", "i4"), ("pages", "i4", (len(cache.groups),)), ("end", "i4")]
        self._places = np.zeros(0, [*cache_columns, ("adapter_slot", "i4")])
        # By a row's offset in its page: whether it needs a new page, or one slides out of its window.
        self._has_event = np.zeros(size, bool)
        self._has_event[[0, *((group.window - 1) % size for group in cache.groups if group.slides)]] = True

    def suits(self, sequence: Sequence) -> bool:
        """Whether the sequence may join now. It has then reported its start, and has its next row's page."""
        length, size = len(sequence.tokens), self._page_size
        return (
            sequence.computed + 1 == length
            and length in sequence.plain_lengths
            and sequence.computed % size > 0
            and sequence.known // size <= sequence.shared
            and sequence.prefill_reported
            and not sequence.unreported_preemptions
        )

    def add(self, sequence: Sequence) -> None:
        sequence.plain_row = row = len(self.sequences)
        self.sequences.append(sequence)
        if row == len(self._draws):
            self._draws, self._places = (np.resize(each, 2 * row + 1) for each in (self._draws, self._places))
        request, at = sequence.request, sequence.computed
        self._draws[row] = draw_row(Draw(request.sampling, sequence.completion, at + 1, request.scoring))
        pages = [table.pages[at // self._page_size] for table in sequence.tables]
        table, end = sequence.tables[0].number, sequence.plain_lengths.stop
        self._places[row] = table, pages, end, sequence.adapter_slot

    def remove(self, sequence: Sequence) -> None:
        """The last sequence takes its place."""
        row, last = sequence.plain_row, self.sequences.pop()
        if last is not sequence:
            self.sequences[row], last.plain_row = last, row
            for each in (self._draws, self._places):
                each[row] = each[len(self.sequences)]
        sequence.plain_row = NOT_PLAIN

    def clear(self) -> None:
        while self.sequences:
            self.sequences.pop().plain_row = NOT_PLAIN

    def drop_ending(self) -> None:
        """Removes the sequences whose next token is their last."""
        count = len(self.sequences)
        ending = np.flatnonzero(self._draws["position"][:count] >= self._places["end"][:count])
        for row in reversed(ending.tolist()):  # A removal moves only the last row.
            self.remove(self.sequences[row])

    def at_page_events(self) -> list[Sequence]:
        """The sequences that have a page to take, to free or to share before their next row."""
        offsets = (self._draws["position"][: len(self.sequences)] - 1) % self._page_size
        chosen = self._has_event[offsets]
        if self.sequences and self.sequences[0].tokens[-1] >= 0:  # No draw is in flight, for any of them.
            chosen |= offsets == self._page_size - 1
        return [self.sequences[row] for row in np.flatnonzero(chosen).tolist()]

    def note_pages(self, sequences: list[Sequence]) -> None:
        """After these have grown."""
        rows, size = [each.plain_row for each in sequences], self._page_size
        pages = [table.pages[each.computed // size] for each in sequences for table in each.tables]
        self._places["pages"][rows] = np.reshape(pages, (len(rows), -1))

    def advance(self, first_draw: int) -> PlainRows:
        """Moves the sequences on as if the step had run. Their draws count from `first_draw`."""
        sequences, fed = self.sequences.copy(), []
        for placeholder, sequence in zip(range(-1 - first_draw, -(2**31), -1), sequences, strict=False):
            tokens = sequence.tokens
            fed.append(tokens[-1])
            tokens.append(placeholder)
            sequence.computed += 1
        draws, places = self._draws[: len(sequences)].copy(), self._places[: len(sequences)].copy()
        self._draws["position"][: len(sequences)] += 1
        positions, tables, pages = draws["position"] - 1, places["table"], places["pages"]
        return PlainRows(sequences, fed, positions, tables, pages, draws, places["adapter_slot"], first_draw)
