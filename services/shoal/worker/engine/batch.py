"""What the planner chose for a step, and how that becomes the arrays that a runner takes."""

from array import array

import numpy as np

from shoal.worker.engine.decoding import Feed, count_rows
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.step import NO_ADAPTER, Ints, PageTables, Step

NO_INTS = np.empty(0, np.int32)


class Batch:
    """The feeds' rows and draws come first. Making this moves the plain decodes on, as feeds were moved."""

    def __init__(self, feeds: list[Feed], plain: PlainDecodes) -> None:
        self.feeds = feeds
        draws = sum(len(feed.scored) + len(feed.drawn) for feed in feeds)
        # A CPU's step flushes the processor's caches, so even numpy calls on no rows would slow it.
        self.plain = plain.advance(first_draw=draws) if plain.sequences else None
        self.rows = count_rows(feeds) + len(plain.sequences)
        self.sequence_count = len(feeds) + len(plain.sequences)

    def adapter_slots(self) -> Ints:
        slots = array("i", [feed.sequence.adapter_slot for feed in self.feeds])
        if self.plain:
            slots.frombytes(self.plain.adapter_slots.tobytes())
        return _as_ints(slots) if max(slots) != NO_ADAPTER else NO_INTS

    def step(self, cache: KvCache, state_sources: Ints, state_targets: Ints, adapter_slots: Ints) -> Step:
        tokens, positions, starts, logit_rows, tables = (array("i") for _ in range(5))
        slots, size = [array("i") for _ in cache.groups], cache.page_size
        for feed in self.feeds:
            starts.append(len(tokens))
            shift, span = len(tokens) - feed.start, range(feed.start, feed.start + len(feed.tokens))
            logit_rows.extend([position + shift for position in (*feed.scored, *feed.drawn)])
            tokens += feed.tokens
            positions.extend(span)
            tables.append(feed.sequence.tables[0].number)
            for own, table in zip(slots, feed.sequence.tables, strict=True):
                own.fromlist([table.pages[at // size] * size + at % size for at in span])
        if plain := self.plain:
            rows = np.arange(len(tokens), self.rows, dtype=np.int32)
            columns = (
                rows,
                rows,
                plain.positions,
                plain.tables,
                *plain.pages.T * size + plain.positions % size,
            )
            for own, column in zip((starts, logit_rows, positions, tables, *slots), columns, strict=True):
                own.frombytes(column.tobytes())
            tokens.fromlist(plain.tokens)
        starts.append(self.rows)
        return Step(
            _as_ints(tokens),
            _as_ints(positions),
            np.array(slots),
            _as_ints(starts),
            PageTables(_as_ints(tables), cache.take_table_changes()),
            _as_ints(logit_rows),
            state_sources,
            state_targets,
            adapter_slots,
            token_types=NO_INTS,
        )


def _as_ints(words: "array[int]") -> Ints:
    return np.frombuffer(words, np.int32)
