"""Real models at their whole depth, and the steps that ask most of a card's memory."""

from dataclasses import replace

import numpy as np

from shoal.worker.engine.step import Draw, PageTables, Sampling, Scoring
from tests.worker.kernels.triton.real_models import MODELS
from tests.worker.models.driving import PAGE, step_of


def whole(name, layers, **more):
    config = MODELS[name] | {"num_hidden_layers": layers} | more
    if pattern := config.get("layer_types"):
        config["layer_types"] = pattern * (layers // len(pattern))
    return config


LLAMA_8B = whole("llama-8b", 32)


def run_step(runner, runs, context=0, every_logit=False):
    """Sequences that feed so many rows each. The last of them has `context` tokens before its rows."""
    starts, groups = np.cumsum([0, *runs]), len(runner.cache_groups)
    positions = np.concatenate([np.arange(rows) for rows in runs])
    positions[starts[-2] :] += context
    logit_rows = np.arange(starts[-1]) if every_logit else starts[1:] - 1
    slots, pages = [positions] * groups, np.zeros((groups, 1, 1))
    step = step_of(0 * positions, positions, slots, starts, pages, logit_rows)
    last_page = np.array([[0, len(runs) - 1, positions[-1] // PAGE, 0]], np.int32)
    step = replace(step, page_tables=PageTables(np.arange(len(runs), dtype=np.int32), last_page))
    if runner.state_count:
        step = replace(step, state_sources=0 * step.starts[1:], state_targets=0 * step.positions)
    if runner.adapter_slots:
        step = replace(step, adapter_slots=np.arange(len(runs), dtype=np.int32) % runner.adapter_slots)
    runner.forward(step)
    if not runner.pooling:
        runner.sample([Draw(Sampling(1), scoring=Scoring(20), banned=(0,))] * len(logit_rows))


def run_hardest_steps(runner):
    """Steps grow, so that no cached block fits the next one. Then the page tables grow among those blocks."""
    rows, running, context = runner.max_step_tokens, runner.max_running, runner.context_length
    batch = [1] * (running - 1)
    for share in (0.4, 0.7, 1):
        run_step(runner, [int(share * rows)], every_logit=True)
    run_step(runner, [*batch, rows - len(batch)], context // 2 - rows)
    run_step(runner, [1], 0)
    run_step(runner, [*batch, rows - len(batch)], context - rows, every_logit=True)
    run_step(runner, [rows], every_logit=True)
