"""Each operation on each back end, against its definition in float64. The definitions are in cases/.

This file imports no torch, because `make test-arm` runs it in an emulator that has none.
"""

import sys
from unittest.mock import Mock

import numpy as np
import pytest

from shoal.worker.kernels.operations import Operations
from tests.worker.kernels.cases.attention import ATTENTION_CASES
from tests.worker.kernels.cases.batches import BATCH_CASES, batch_step
from tests.worker.kernels.cases.bench import LOGIT_ROWS, ROWS, TOKENS, WIDTH, Bench, start_case
from tests.worker.kernels.cases.rows import ROW_CASES
from tests.worker.models.driving import Feed, make_step

BACKENDS = ["reference", "cpu", *["triton"] * (sys.platform == "linux")]
CASES = ROW_CASES | ATTENTION_CASES


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_operation_does_what_its_definition_says(name, case):
    executor, expected = start_case(CASES[case], name)
    wanted = LOGIT_ROWS if CASES[case].keywords.get("narrows") else None
    executor.forward(make_step(Feed(TOKENS, 0, [3, 0, 2], wanted)))
    np.testing.assert_allclose(executor.logits(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("case", BATCH_CASES)
@pytest.mark.parametrize("name", BACKENDS)
def test_an_operation_keeps_the_sequences_of_a_step_apart(name, case):
    executor, expected = start_case(BATCH_CASES[case], name, pages=6)
    executor.forward(batch_step(BATCH_CASES[case]))
    np.testing.assert_allclose(executor.logits(), expected, rtol=0, atol=2e-5)


def test_every_operation_has_a_case():
    ops = Mock(Operations)
    for case in (CASES | BATCH_CASES).values():
        case(Bench(Mock()), np.ones((ROWS, WIDTH)))[0](ops, None)
    unused = {name for name in vars(Operations) if name[0] != "_"} - {name for name, *_ in ops.method_calls}
    # The first two take several processes: see parallel/test_ranks.py. The others are in test_recurrent.py.
    assert unused == {"all_reduce", "all_gather", "convolve", "delta_rule"}
