"""At which page edges a sequence leaves a snapshot of its recurrent state.

A snapshot is as large as hundreds of pages, so most edges get none. Edges are numbered by the pages before
them: a snapshot at edge n is found by the hash of page n - 1.
"""

from collections import Counter

from shoal.worker.engine.sequence import Sequence
from shoal.worker.engine.state_pool import Purpose


class SnapshotPolicy:
    """It knows the prompts that wait, so that the first of a burst leaves a snapshot for the others."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        # By request, since a request's sequences have one prompt: its hashes, and the sequences that wait.
        self._waiting: dict[int, tuple[list[bytes], set[Sequence]]] = {}
        self._waiting_with: Counter[bytes] = Counter()  # how many of those prompts have each page

    def add_waiting(self, sequence: Sequence, cacheable_tokens: int) -> None:
        if (key := sequence.request.key) not in self._waiting:
            hashes = sequence.page_hashes(cacheable_tokens, self._page_size)
            self._waiting[key] = hashes, set()
            self._waiting_with.update(hashes)
        self._waiting[key][1].add(sequence)

    def remove_waiting(self, sequence: Sequence) -> None:
        if (entry := self._waiting.get(sequence.request.key)) is None:
            return
        hashes, siblings = entry
        siblings.discard(sequence)
        if not siblings:
            del self._waiting[sequence.request.key]
            for each in hashes:
                if left := self._waiting_with.pop(each) - 1:
                    self._waiting_with[each] = left

    def prompt_edge(self, sequence: Sequence) -> int:
        """Where a chat's next turn goes on from. It lies one to two pages before the prompt's end.

        A template may end the prompt with a few tokens, such as `<think>`, that it drops from the history.
        """
        return len(sequence.request.prompt) // self._page_size - 1

    def purpose_at(self, sequence: Sequence, edge: int) -> Purpose | None:
        """Why the sequence should leave a snapshot at an edge that it is passing. None if it should not."""
        assert sequence.state
        pages_left = len(sequence.request.prompt) // self._page_size - edge
        if pages_left < 0:
            # Any page may be an answer's last. An answer that is computed again is known to go further.
            return Purpose.ANSWER if len(sequence.tokens) <= (edge + 2) * self._page_size else None
        if edge == sequence.state.parting_edge:
            return Purpose.SHARED
        if edge == self.prompt_edge(sequence) or self._waiting_prompt_parts_at(sequence, edge):
            return Purpose.PROMPT
        # Nobody knows yet where a system prompt ends. With snapshots 0, 2, 4, 8... pages before the end, the
        # second request computes again no more of it than the length of the first one's question.
        is_power_of_two = pages_left & (pages_left - 1) == 0
        return Purpose.FALLBACK if is_power_of_two and edge > sequence.state.parting_edge else None

    def _waiting_prompt_parts_at(self, sequence: Sequence, edge: int) -> bool:
        """Whether some prompt that waits has the page before the edge, and not the page after it."""
        hashes, counts = sequence.hashes, self._waiting_with
        return counts[hashes[edge - 1]] > (counts[hashes[edge]] if edge < len(hashes) else 0)
