"""Block diffusion: a sequence denoises one block at a time, and its tokens grow by whole blocks.

A pass that fills a position still saw a mask there, so a finished block's K and V are stale. They are made
again as the first rows of the next block's first pass. That commit is just like a prompt's last chunk.
"""

from array import array
from dataclasses import dataclass, replace

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.worker.engine.decoding import DrawResult, Feed, GrantRows, require_tokens
from shoal.worker.engine.guide import MaskRequest
from shoal.worker.engine.sequence import Output, Sequence
from shoal.worker.engine.step import NO_TOKEN, Draw, Ints, Runner, Score


@dataclass(frozen=True, slots=True)
class Filling:
    threshold: float = 0.95
    edit_threshold: float = 1.0  # Nothing is more confident than 1, so this turns edits off.
    max_edit_passes: int = 16


class OpenBlock:
    """A position is open while it is not in `filled`, whatever token it holds."""

    def __init__(self, sequence: Sequence, start: int, fixed_end: int, size: int, filling: Filling) -> None:
        self.positions = range(start, start + size)
        self.free = range(max(start, fixed_end), start + size)
        self.filled = {at: sequence.tokens[at] for at in range(start, self.free.start)}
        self.scores: dict[int, Score | None] = {}  # from the pass that wrote each token
        self.filling = replace(filling, **sequence.request.filling)
        self.edits = self.filling.edit_threshold < 1 and not sequence.guidance
        self.passes = self.edit_passes = 0

    def write(self, at: int, result: DrawResult) -> None:
        self.filled[at], self.scores[at] = result.token, result.score


class Diffusion:
    """First done, first out: each step is one pass, and a sequence whose block is done goes straight on."""

    draft = None

    def __init__(self, blocks: DiffusionBlocks, filling: Filling) -> None:
        self.min_rows = 2 * blocks.size  # so that a commit never needs a pass of its own
        self._size, self._mask_id, self._filling = blocks.size, blocks.mask_id, filling

    def plans_ahead(self, feeds: list[Feed]) -> bool:
        return False

    def eligible(self, sequences: list[Sequence]) -> list[Sequence]:
        return sequences

    def pending_rows(self, sequence: Sequence) -> int:
        if sequence.made >= sequence.request.max_tokens:
            return 0
        return self.cacheable_tokens(sequence) + self._size - sequence.computed

    def rows_to_feed(self, sequence: Sequence, budget: int) -> int:
        return min(self.pending_rows(sequence), budget - budget % self._size)

    def cacheable_tokens(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - len(sequence.tokens) % self._size

    def feed(self, sequence: Sequence, rows: int, first_draw: int) -> Feed:
        start, end = sequence.computed, sequence.computed + rows
        sequence.computed = min(end, self.cacheable_tokens(sequence))
        tokens, drawn = sequence.tokens[start : sequence.computed], []
        if end > sequence.computed:
            block = sequence.decoding_state = sequence.decoding_state or self._open(
                sequence, len(sequence.request.prompt)
            )
            tokens += array("i", [block.filled.get(at, self._mask_id) for at in block.positions])
            drawn = [at for at in block.free if block.edits or at not in block.filled]
        return Feed(sequence, start, tokens, range(0), drawn)

    def final_tokens(self, feed: Feed) -> int:
        return feed.sequence.computed

    def plain_lengths(self, sequence: Sequence) -> range:
        return range(0)

    def wants_feeds(self, running: list[Sequence], runner: Runner) -> bool:
        return False

    def add_guesses(self, feeds: list[Feed], rows: int, runner: Runner, grant_rows: GrantRows) -> list[Feed]:
        return feeds

    def question(self, feed: Feed) -> MaskRequest:
        block: OpenBlock = feed.sequence.decoding_state
        filled = array("i", [block.filled[at] for at in range(block.free.start, feed.drawn[0])])
        return MaskRequest(feed.sequence.output_before(block.free.start) + filled)

    def undo_draws(self, feed: Feed) -> None:
        pass  # A pass changes a block only when it is accepted.

    def draws(self, feed: Feed, masks: list[Ints]) -> list[Draw]:
        sequence, request = feed.sequence, feed.sequence.request
        first_stop = len(request.prompt) + request.min_tokens
        return [
            Draw(
                request.sampling,
                sequence.completion,
                at,
                request.scoring,
                banned=(self._mask_id, *request.stop_ids) if at < first_stop else (self._mask_id,),
                allowed=masks[0] if masks and at == feed.drawn[0] else None,
                block_pass=sequence.decoding_state.passes if sequence.decoding_state else 0,
                wants_confidence=True,
            )
            for at in feed.drawn
        ]

    def check(self, feed: Feed, results: list[DrawResult]) -> MaskRequest | None:
        """Only the first token was drawn under its mask. The grammar has yet to see those after it."""
        *guesses, _ = _confident_run(feed, results)
        if not guesses or NO_TOKEN in guesses:
            return None
        return self.question(feed)._replace(guesses=tuple(guesses), needs_guesses=True)

    def accept(self, feed: Feed, results: list[DrawResult]) -> Output | None:
        require_tokens(results)
        sequence, by_position = feed.sequence, dict(zip(feed.drawn, results, strict=True))
        block: OpenBlock = sequence.decoding_state
        block.passes += 1
        block.edit_passes += len(block.filled) == self._size
        changed = True
        if sequence.guidance:
            self._fill_in_order(feed, results)
        else:
            changed = _fill(block, by_position)
        if block.edits and changed:
            if len(block.filled) < self._size or block.edit_passes < block.filling.max_edit_passes:
                return None
        elif not changed:
            sequence.computed = block.positions.stop  # This pass saw the final tokens, so it was the commit.
        return self._close(sequence, block)

    def _open(self, sequence: Sequence, fixed_end: int) -> OpenBlock:
        return OpenBlock(sequence, self.cacheable_tokens(sequence), fixed_end, self._size, self._filling)

    def _fill_in_order(self, feed: Feed, results: list[DrawResult]) -> None:
        """Under a grammar, tokens become final from left to right, while they are confident and allowed."""
        guidance, question = feed.sequence.guidance, self.check(feed, results)
        answer = guidance.answer(question) if guidance and question else None
        block: OpenBlock = feed.sequence.decoding_state
        block.write(feed.drawn[0], results[0])
        masks = answer.masks[1 : len(question.guesses) + 1] if answer and question else []
        for at, result, mask in zip(feed.drawn[1:], results[1:], masks, strict=False):
            word, bit = divmod(result.token, 32)
            if not mask[word] >> bit & 1:
                return
            block.write(at, result)

    def _close(self, sequence: Sequence, block: OpenBlock) -> Output | None:
        """Hands the block over, unless a position is open before its end or the sequence's."""
        known, finish = len(sequence.tokens), None
        for last in block.free:
            if last not in block.filled:
                return None
            if last < known and block.filled[last] != sequence.tokens[last]:
                # A caller's prefix that ends in mid-block is denoised afresh, since only that goes on as if
                # uninterrupted. The model did not write this one, so it is held fixed like a prompt.
                sequence.decoding_state, sequence.computed = (
                    self._open(sequence, known),
                    block.positions.start,
                )
                return None
            if finish := sequence.request.finish_at(last, block.filled[last]):
                break
        new = range(known, last + 1)
        output = Output(sequence.request.key, sequence.completion, sequence.made, finish=finish)
        output.tokens = [block.filled[at] for at in new]
        output.scores = [score for at in new if (score := block.scores[at])]
        sequence.tokens.extend(output.tokens)
        sequence.decoding_state = None
        return output


class SynchronousDiffusion(Diffusion):
    """No sequence joins or starts a block while any block is open. Finished blocks cost no rows."""

    def eligible(self, sequences: list[Sequence]) -> list[Sequence]:
        if not any(each.decoding_state for each in sequences):
            return sequences
        return [each for each in sequences if each.decoding_state or (each.running and self._prefills(each))]

    def _prefills(self, sequence: Sequence) -> bool:
        return self.pending_rows(sequence) > self.min_rows


def _confident_run(feed: Feed, results: list[DrawResult]) -> list[int]:
    """The first token, and those after it while they are confident and the sequence goes on."""
    tokens: list[int] = []
    for at, result in zip(feed.drawn, results, strict=True):
        if tokens and result.confidence <= feed.sequence.decoding_state.filling.threshold:
            break
        tokens.append(result.token)
        if feed.sequence.request.finish_at(at, result.token):
            break
    return tokens


def _fill(block: OpenBlock, results: dict[int, DrawResult]) -> bool:
    """Returns whether anything changed. A tie for the most confident goes to the leftmost."""
    filling, filled = block.filling, block.filled
    best = max((at for at in results if at not in filled), key=lambda at: results[at].confidence, default=-1)
    chosen = [
        at
        for at, (token, _, confidence) in results.items()
        if at == best
        or (
            token != filled.get(at)
            and confidence > (filling.edit_threshold if at in filled else filling.threshold)
        )
    ]
    for at in chosen:
        block.write(at, results[at])
    return bool(chosen)
