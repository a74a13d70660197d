"""What the planner chose for a step, and how that becomes the arrays that a runner takes."""

from array import array

import numpy as np

from shoal.worker.engine.decoding import Feed, count_rows
from shoal.worker.engine.kv_cache import KvCache
from shoal.worker.engine.plain_decodes import PlainDecodes
from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.step import Ints, PageTables, Step


class Batch:
    """The feeds' rows and draws come first, and then those of the plain decodes."""

    def __init__(self, feeds: list[Feed], plain: list[Sequence]) -> None:
        self.feeds = feeds
        self.plain = PlainDecodes(plain, sum(len(feed.scored) + len(feed.drawn) for feed in feeds))
        self.rows = count_rows(feeds) + len(plain)
        self.sequences = [feed.sequence for feed in feeds] + plain

    def step(self, cache: KvCache, state_sources: Ints, state_targets: Ints) -> Step:
        tokens, positions, starts, logit_rows = array("i"), array("i"), array("i"), array("i")
        for feed in self.feeds:
            starts.append(len(tokens))
            shift = len(tokens) - feed.start
            logit_rows.extend([position + shift for position in (*feed.scored, *feed.drawn)])
            tokens += feed.tokens
            positions.extend(range(feed.start, feed.start + len(feed.tokens)))
        starts.extend(range(len(tokens), self.rows + 1))
        logit_rows.extend(range(len(tokens), self.rows))
        tokens.fromlist(self.plain.tokens)
        positions.fromlist(self.plain.positions)
        pages = [self._pages(group, cache.page_size) for group in range(len(cache.groups))]
        slots = np.array(pages) * cache.page_size + np.array(positions) % cache.page_size
        numbers = array("i", [each.tables[0].number for each in self.sequences])
        return Step(
            np.array(tokens),
            np.array(positions),
            slots,
            np.array(starts),
            PageTables(np.array(numbers), cache.take_table_changes()),
            np.array(logit_rows),
            state_sources,
            state_targets,
        )

    def _pages(self, group: int, page_size: int) -> "array[int]":
        """The page of each row."""
        pages = []
        for feed in self.feeds:
            own = feed.sequence.tables[group].pages
            pages += [own[at // page_size] for at in range(feed.start, feed.start + len(feed.tokens))]
        plain = zip(self.plain.sequences, self.plain.positions, strict=True)
        return array("i", pages + [each.tables[group].pages[at // page_size] for each, at in plain])
