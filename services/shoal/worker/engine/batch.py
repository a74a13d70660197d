"""What the planner chose for a step, and how that becomes the arrays that a runner takes."""

from array import array

import numpy as np

from shoal.worker.engine.decoding import Feed, count_rows
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.step import Ints, PageTables, Step


class Batch:
    """The feeds' rows and draws come first. Making this moves the plain decodes on, as feeds were moved."""

    def __init__(self, feeds: list[Feed], plain: PlainDecodes) -> None:
        self.feeds = feeds
        self.plain = plain.advance(first_draw=sum(len(feed.scored) + len(feed.drawn) for feed in feeds))
        self.rows = count_rows(feeds) + len(self.plain.sequences)
        self.sequence_count = len(feeds) + len(self.plain.sequences)

    def step(self, cache: KvCache, state_sources: Ints, state_targets: Ints) -> Step:
        tokens, positions, starts, logit_rows, tables, pages = (array("i") for _ in range(6))
        size = cache.page_size
        for feed in self.feeds:
            starts.append(len(tokens))
            shift, span = len(tokens) - feed.start, range(feed.start, feed.start + len(feed.tokens))
            logit_rows.extend([position + shift for position in (*feed.scored, *feed.drawn)])
            tokens += feed.tokens
            positions.extend(span)
            tables.append(feed.sequence.tables[0].number)
            pages.fromlist([table.pages[at // size] for at in span for table in feed.sequence.tables])
        bounds = np.arange(len(tokens), self.rows + 1, dtype=np.int32).tobytes()
        starts.frombytes(bounds)
        logit_rows.frombytes(bounds[: -logit_rows.itemsize])
        tokens.fromlist(self.plain.tokens)
        for column, plain in (
            (positions, self.plain.positions),
            (tables, self.plain.tables),
            (pages, self.plain.pages),
        ):
            column.frombytes(plain.tobytes())
        at = np.array(positions)
        slots = np.array(pages).reshape(self.rows, -1).T * size + at % size
        page_tables = PageTables(np.array(tables), cache.take_table_changes())
        return Step(
            np.array(tokens),
            at,
            slots,
            np.array(starts),
            page_tables,
            np.array(logit_rows),
            state_sources,
            state_targets,
        )
