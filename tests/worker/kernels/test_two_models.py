"""A draft model and its target take turns in one process, and neither changes the other's results."""

import numpy as np
import pytest

from shoal.worker.engine.step import Draw, Sampling
from tests.checkpoints import make_checkpoint
from tests.worker.doctor.planting import needs_triton
from tests.worker.models.driving import Feed, forward, open_runner

# Both models use the same page. A negative token stands for the model's own last draw.
FEEDS = [Feed([5, 17, 200], 0, [0], [2]), Feed([-1], 3, [0]), Feed([-1], 4, [0])]
SIZES = {"draft": {"hidden_size": 32, "intermediate_size": 48, "seed": 1}, "target": {"seed": 2}}


def take_turns(runners):
    """Each runner's tokens and logits. Every runner's forward pass comes before the first of them samples."""
    results = [[] for _ in runners]
    for position, feed in enumerate(FEEDS):
        for runner in runners:
            forward(runner, feed)
        draws = [Draw(Sampling(temperature=1, seed=7), position=position)]
        waits = [runner.sample(draws) for runner in runners]
        for own, runner, wait in zip(results, runners, waits, strict=True):
            own.append((wait().tokens, runner.logits()))
    return results


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=needs_triton)])
def test_two_models_that_take_turns_give_the_results_that_each_gives_alone(tmp_path, backend):
    def open_model(folder):
        return open_runner(folder, backend, threads=1, max_step_tokens=8, kv_cache_tokens=64)

    folders = [make_checkpoint(tmp_path / name, num_hidden_layers=1, **own) for name, own in SIZES.items()]
    alone = [take_turns([open_model(folder)])[0] for folder in folders]
    assert [tokens for tokens, _ in alone[0]] != [tokens for tokens, _ in alone[1]]
    np.testing.assert_equal(take_turns([open_model(folder) for folder in folders]), alone)
