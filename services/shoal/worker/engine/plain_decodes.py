"""The sequences of a step that only feed their last token and draw the next.

They are most of a large step, and a GPU would wait for the host if each had a Feed and went through its
`Decoding`. So they are kept as columns. A Feed would give the same result, and a sequence gets one in any
step in which more happens to it: a new page, a guess, a grammar, a penalty, or its first or last token.
"""

from array import array

from shoal.worker.engine.decoding import Feed
from shoal.worker.engine.sequence import Output, Sequence
from shoal.worker.engine.step import NO_TOKEN, Draw, Drawn


def is_plain(sequence: Sequence, page_size: int) -> bool:
    """Whether the sequence is running, and its next step needs no new page and has none to share."""
    known = len(tokens := sequence.tokens)
    return (
        sequence.computed + 1 == known
        and known in sequence.plain_lengths
        and sequence.computed % page_size > 0
        and (known - (tokens[-1] < 0)) // page_size <= sequence.shared
    )


class PlainDecodes:
    """Making this moves the sequences on as if the step had run. Their draws count from `first_draw`."""

    def __init__(self, sequences: list[Sequence], first_draw: int) -> None:
        self.sequences, self._first_draw = sequences, first_draw
        self.tokens = [each.tokens[-1] for each in sequences]
        self.positions = [each.computed for each in sequences]
        for draw, sequence in enumerate(sequences, first_draw):
            sequence.computed += 1
            sequence.tokens.append(-1 - draw)

    def draws(self) -> list[Draw]:
        return [
            Draw(each.request.sampling, each.completion, position + 1, each.request.scoring)
            for each, position in zip(self.sequences, self.positions, strict=True)
        ]

    def accept(self, drawn: Drawn, outputs: dict[Sequence, Output]) -> tuple[int, list[tuple[Feed, int]]]:
        """Adds the ordinary tokens to `outputs`, and counts them. The others get feeds, with their draws."""
        accepted, others, draw = 0, [], self._first_draw - 1
        tokens = drawn.tokens[self._first_draw :]
        for sequence, position, token in zip(self.sequences, self.positions, tokens, strict=True):
            request, draw = sequence.request, draw + 1
            if (
                token == NO_TOKEN
                or token in request.stop_ids
                or position + 2 not in sequence.plain_lengths
                or sequence.ended
                or sequence.unreported_passes
                or sequence.unreported_preemptions
                or not sequence.prefill_reported
            ):
                fed = array("i", [self.tokens[draw - self._first_draw]])
                others.append((Feed(sequence, position, fed, range(0), range(position, position + 1)), draw))
                continue
            sequence.tokens[position + 1] = token
            if (output := outputs.get(sequence)) is None:
                output = outputs[sequence] = Output(request.key, sequence.completion, 0)
            if not output.tokens:
                output.offset = position + 1 - len(request.prompt)
            output.tokens.append(token)
            output.passes.append(1)
            if request.scoring:
                output.scores.append(drawn.scores[draw])
            accepted += 1
        return accepted, others
