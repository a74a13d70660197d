"""A proposer that needs no model: it copies from the sequence's own text."""

from array import array

from shoal.worker.engine.speculation.offers import Offer, Proposer

_LONGEST_MATCH = 12
_LEARNING_RATE = 0.15


class NgramLookup:
    """Guesses that a sequence goes on as it did after the longest earlier match of its last tokens.

    The lookup learns its odds from every token, guessed or not. So it costs no rows to stop guessing, or to
    find out when guessing would pay again.
    """

    def __init__(self) -> None:
        self._known = 0  # the tokens that it has seen
        self._next = 0  # the position after the match
        self._length = 0  # of the match
        self._odds = [length / (length + 3) for length in range(_LONGEST_MATCH + 1)]

    def offer(self, tokens: "array[int]", known: int, most: int, least_odds: float) -> Offer:
        chances, guesses = self.guesses(tokens, known, most, least_odds), list[int]()
        for at in chances:  # A match that reaches the last token goes on into the guesses themselves.
            guesses.append(tokens[at] if at < known else guesses[at - known])
        return Offer(Proposer.NGRAM, guesses, list(chances.values()))

    def guesses(self, tokens: "array[int]", known: int, most: int, least_odds: float) -> dict[int, float]:
        """The chance of getting as far as each guess, by the position of the token to copy."""
        self._follow(tokens, known)
        chances, chance = {}, 1.0
        for ahead in range(most if self._length else 0):
            chance *= self._odds[min(self._length + ahead, _LONGEST_MATCH)]
            if chance < least_odds:
                break
            chances[self._next + ahead] = chance
        return chances

    def _follow(self, tokens: "array[int]", known: int) -> None:
        while self._length and self._known < known:
            right = tokens[self._next] == tokens[self._known]
            self._odds[self._length] += _LEARNING_RATE * (right - self._odds[self._length])
            self._length = min(self._length + 1, _LONGEST_MATCH) if right else 0
            self._next, self._known = self._next + 1, self._known + 1
        if not self._length:
            self._search(tokens, known)

    def _search(self, tokens: "array[int]", known: int) -> None:
        """One scan from the end: a longer match can only lie before the latest shorter one."""
        self._known, size = known, tokens.itemsize
        text, end = tokens.tobytes(), (known - 1) * size
        for _ in range(min(_LONGEST_MATCH, known - 1)):
            suffix = text[(known - self._length - 1) * size : known * size]
            if (found := text.rfind(suffix, 0, end)) < 0:
                return
            end = found + len(suffix)
            if found % size:  # The bytes match by chance, across tokens.
                end -= 1
            else:
                self._next, self._length = end // size, self._length + 1
