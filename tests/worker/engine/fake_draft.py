"""A draft model for the fake runner, which is right as often as a test asks."""

import math
import random

from shoal.worker.engine.kv_cache import CacheGroup
from shoal.worker.engine.speculation.draft_costs import DraftCosts
from shoal.worker.engine.speculation.draft_proposer import DraftProposer
from shoal.worker.engine.step import NO_TOKEN, Drawn
from tests.worker.engine import fake_runner
from tests.worker.engine.fake_runner import CONTEXT, PAGE, POISON, VOCABULARY, FakeRunner


class FakeDraftRunner(FakeRunner):
    """Like the runner that it extends, it fails a pass whose pages or states hold the wrong tokens."""

    def __init__(self, right=0.7, pages=4000, windows=(), states=0, context_length=CONTEXT, **limits):
        groups = [CacheGroup(PAGE, CONTEXT, *each) for each in ((CONTEXT, pages), *windows)]
        super().__init__(groups, False, 1, 64, states)
        self.right, self.cache_groups, self.state_count = right, tuple(groups), states
        self.context_length, self.vocab_size = context_length, limits.get("vocab_size", POISON + 1)
        self.max_running = limits.get("max_running", 64)
        self.max_step_tokens = limits.get("max_step_tokens", 256)

    def forward(self, step):
        assert len(step.tokens) <= self.max_step_tokens
        assert len(step.starts) - 1 <= self.max_running
        assert max(step.positions) < self.context_length
        assert 0 <= min(step.tokens) <= max(step.tokens) < self.vocab_size
        super().forward(step)

    def sample(self, draws):
        tokens, confidences = [], []
        for draw, context in zip(draws, self._contexts, strict=True):
            assert draw.position == len(context), (
                "the draft would draw with other noise than the served model"
            )
            chance = random.Random(fake_runner.state_of(context))
            is_right = chance.random() < self.right
            token = (fake_runner.next_token(context, draw.completion) + (not is_right)) % VOCABULARY
            confidence = chance.uniform(0.3, 1) if is_right else chance.uniform(0, 0.7)
            is_broken = POISON in context or math.isnan(self.right)
            tokens.append(NO_TOKEN if is_broken else token % self.vocab_size)
            confidences.append(math.nan if is_broken else confidence)
        return lambda: Drawn(tokens, {}, confidences)


class NoCosts(DraftCosts):
    is_in_debt = False

    def of_pass(self, draft_times, rows):
        return 0.0


class FreeDraft(DraftProposer):
    """Its passes seem to take no time, so that it runs whatever the machine's speed."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.costs = NoCosts()


def any_draft(seed):
    """With limits that make it run out of everything by turns."""
    chance, draft = random.Random(f"draft {seed}"), FreeDraft(VOCABULARY)
    window = chance.choice([1, 5, 11])
    draft.use_runner(
        FakeDraftRunner(
            right=chance.choice([0.5, 0.8, 1]),
            pages=chance.choice([6, 20, 400]),
            windows=chance.choice([[], [(window, window // PAGE + chance.choice([2, 6, 40]))]]),
            states=chance.choice([0, 0, 3, 16]),
            context_length=chance.choice([25, CONTEXT, CONTEXT]),
            vocab_size=chance.choice([VOCABULARY - 2, POISON + 1]),
            max_running=chance.choice([2, 64]),
            max_step_tokens=chance.choice([3, 16, 256]),
        )
    )
    return draft
