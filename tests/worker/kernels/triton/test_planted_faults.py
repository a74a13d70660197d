"""Plants a fault in a copy of the back end, and shows that a test of `make test` then fails, and why."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.worker.doctor.planting import plant


class Fault(NamedTuple):
    file: str
    text: str
    replacement: str
    test: str  # within tests/worker/kernels/
    symptom: str


IN_FLOAT32 = "test_conformance.py::test_an_operation_does_what_its_definition_says[triton-{}]".format
IN_BFLOAT16 = (
    "triton/test_bfloat16.py::test_an_operation_is_off_by_a_few_roundings_that_lean_neither_way[{}]".format
)
REPLAYED = "triton/test_cuda.py::test_replayed_steps_match_the_reference_and_wait_for_nothing[qwen3_moe]"
TRUNCATE = 'fp_downcast_rounding="rtz"'
FAULTS = {
    # The first three change no result in the interpreter.
    "a dropped mask": Fault(
        "rowwise.py",
        "tl.load(scale + columns, columns < SIZE, 0)",
        "tl.load(scale + columns)",
        IN_FLOAT32("RMSNorm"),
        "_norm: out of bounds: reads",
    ),
    "one row past an expert's weights": Fault(
        "products/kernel.py",
        "tl.minimum(first + places, SPEC.outputs - 1)",
        "tl.minimum(first + places, SPEC.outputs)",
        IN_FLOAT32("experts, softmax"),
        "reached by its address",
    ),
    "two programs that merge one row": Fault(
        "attention/merge.py",
        "number += tl.num_programs(1)",
        "number += 1",
        "triton/test_attention.py::test_split_and_whole_tiles_attend_to_all_their_keys",
        "_merge: race",
    ),
    "one key too many": Fault(
        "attention/paged.py",
        "keys[None, :] < visible_ends[:, None]",
        "keys[None, :] <= visible_ends[:, None]",
        IN_FLOAT32("attend"),
        "Not equal to tolerance",
    ),
    "K's scale for V": Fault(
        "attention/paged.py",
        "cache_scales + lines + to_values",
        "cache_scales + lines",
        IN_FLOAT32("attend, int8 cache, window"),
        "Not equal to tolerance",
    ),
    "a truncated norm": Fault(
        "rowwise.py",
        "columns, normed, inside)",
        f"columns, normed.to(out.dtype.element_ty, {TRUNCATE}), inside)",
        IN_BFLOAT16("RMSNorm"),
        "the errors lean",
    ),
    "truncated weights of attention": Fault(
        "attention/paged.py",
        "weights.to(q.dtype)",
        f"weights.to(q.dtype, {TRUNCATE})",
        IN_BFLOAT16("latent"),
        "the errors lean",
    ),
    "a truncated product": Fault(
        "products/kernel.py",
        "sums.to(out.dtype.element_ty)",
        f"sums.to(out.dtype.element_ty, {TRUNCATE})",
        IN_BFLOAT16("experts, softmax"),
        "the errors are large",
    ),
    "a truncated cache": Fault(
        "attention/cache_writes.py",
        "tl.store(at, x, inside)",
        f"tl.store(at, x.to(at.dtype.element_ty, {TRUNCATE}), inside)",
        "triton/test_bfloat16.py::test_rotated_heads_are_rounded_to_the_nearest",
        "Tensor-likes are not close",
    ),
    "a truncated recurrence": Fault(
        "recurrent/delta_rule.py",
        "tl.sum(state * q, 0), is_value)",
        f"tl.sum(state * q, 0).to(out.dtype.element_ty, {TRUNCATE}), is_value)",
        "triton/test_bfloat16.py::test_so_is_a_recurrent_operation",
        "the errors lean",
    ),
    "FP8 rows scaled for a largest value of 440": Fault(
        "float8.py",
        "tl.store(scales + items, scale,",
        "tl.store(scales + items, scale * (448 / 440),",
        "triton/test_products.py::test_a_dense_product_of_each_form[FP8 by channel-torch.float16]",
        "Not equal to tolerance",
    ),
    "an earlier adapter's ranks": Fault(
        "adapters/low_rank.py",
        "(ranks[:, None] < total_rank) & (inputs < LAYOUT.inputs)",
        "inputs < LAYOUT.inputs",
        "triton/test_low_rank.py::test_an_adapter_reads_only_its_own_ranks_and_writes_only_tiles_that_it_changes",
        "assert",
    ),
    "an encoder that looks only back": Fault(
        "attention/paged.py",
        "0 if cache.spec.bidirectional else cache.spec.block_size",
        "cache.spec.block_size",
        "triton/test_encoders.py::test_packed_inputs_match_the_reference[mean]",
        "Not equal to tolerance",
    ),
    "a wait within a graph": Fault(
        "operations.py",
        "x.index_select(0, self._step.logit_rows)",
        "x.index_select(0, self._step.logit_rows) * (int(self._step.logit_rows[0]) >= 0)",
        REPLAYED,
        "waits for the device during a capture",
    ),
    "a download that is read early": Fault(
        "devices.py", "copied.synchronize()", "pass", REPLAYED, str(0x55555555)
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_a_test(tmp_path, name):
    fault, root = FAULTS[name], Path(__file__).parents[4]
    variables = os.environ | plant(tmp_path, fault[:3]) | {"TEST_DEVICE": "cpu"}
    command = [sys.executable, "-m", "pytest", "-x", "--tb=line", f"tests/worker/kernels/{fault.test}"]
    result = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert (result.returncode, fault.symptom in result.stdout) == (1, True), result.stdout[-1500:]
