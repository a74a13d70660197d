"""Grammars that can be checked by hand, and whose answers a test can hold back."""

from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from shoal.common.errors import Code, RequestError
from shoal.worker.engine.guide import MaskReply
from tests.worker.engine.fake_runner import VOCABULARY


class FakeGuide:
    """It answers at once, unless `holds` says otherwise: then the answer waits for `release`."""

    slow = costly = False

    def __init__(self):
        self.holds = lambda: False
        self.held = []

    def ask(self, question):
        self.held.append((question, future := Future()))
        if not self.holds():
            self._answer(*self.held.pop())
        return future

    def release(self):
        while self.held:
            self._answer(*self.held.pop())

    def forced(self, tokens):
        return []

    def _answer(self, question, future):
        tokens = question.output.tolist()
        try:
            masks = [self.allowed(tokens)] if question.wants_masks else []
        except RequestError as error:
            future.set_exception(error)
            return
        with suppress(RequestError):
            for count, guess in enumerate(question.guesses, 1):
                if not masks[-1] >> guess & 1:
                    break
                masks.append(self.allowed([*tokens, *question.guesses[:count]]))
        future.set_result(MaskReply([np.array([mask], np.int32) for mask in masks], self.forced(tokens)))


class Counting(FakeGuide):
    """Allows only the token that counts the output so far, and raises `error` at the count `breaks`."""

    def __init__(self, breaks=None, error=None, forces=0):
        super().__init__()
        self._breaks, self._error, self._forces = breaks, error, forces

    def allowed(self, tokens):
        assert tokens == list(range(len(tokens)))
        if len(tokens) == self._breaks:
            raise self._error
        return 1 << len(tokens)

    def forced(self, tokens):
        return list(range(len(tokens), self._forces))


class NoRepeats(FakeGuide):
    """Allows any token but the last few, and breaks at `breaks`."""

    def __init__(self, breaks=None):
        super().__init__()
        self._breaks = breaks

    def allowed(self, tokens):
        if len(tokens) == self._breaks:
            raise RequestError(Code.INTERNAL, "broken")
        return sum(1 << each for each in range(VOCABULARY) if each not in tokens[-8:])
