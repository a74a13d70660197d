"""The ways in which a trial's results are judged. Each runs the kernels, so each may raise, crash or hang."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shoal.checkpoint.peft.adapter import RankLimits
from shoal.checkpoint.tensors import Tensor
from shoal.common.settings import WorkerSettings
from shoal.models.spec import Mlp, ModelSpec
from shoal.worker.doctor.outcome import Outcome, Status
from shoal.worker.doctor.plain_model import plain_logits
from shoal.worker.doctor.tolerances import tolerance, worst_error
from shoal.worker.doctor.trial_weights import QuantizedTrialWeights, TrialWeights, random_adapter
from shoal.worker.doctor.trials import ATTENTION, MLP, TRIALS, Ops, Probe, Trial, Weights, tiny_spec
from shoal.worker.doctor.workload import TrialWorkload
from shoal.worker.kernels.backend import Executor, ForwardPass, WeightStore
from shoal.worker.parallel.placement import open_device
from shoal.worker.runner.adapter_layout import AdapterLayout
from shoal.worker.runner.backends import open_backend
from shoal.worker.runner.decoder import Decoder
from shoal.worker.runner.weight_loading import load_weights

_ADAPTER_RANKS = (5, 16)  # by slot


def against_reference(name: str, settings: WorkerSettings) -> Outcome:
    trial = TRIALS[name]
    workload = workload_of(trial, settings)
    found = workload.run(start(trial, workload, settings))
    return _judge(found, _reference_logits(trial, workload, settings), tolerance(trial, settings))


def with_tuned_tiles(name: str, settings: WorkerSettings) -> Outcome:
    """Widens a trial's MLP or experts until they are worth tuning. All its steps take the same tiles."""
    (layer,), rows = TRIALS[name].spec.layers, 16
    part = layer.feed_forward
    wide = replace(part, size=2048) if isinstance(part, Mlp) else replace(part, mlp_size=512)
    trial = replace(TRIALS[name], spec=tiny_spec(feed_forward=wide))
    workload = TrialWorkload(trial.spec, [(rows, 0, 0), (1, 2, 0)], whole_model=False)
    found = workload.run(start(trial, workload, replace(settings, max_step_tokens=rows)))
    return _judge(found, _reference_logits(trial, workload, settings), tolerance(trial, settings))


def against_numpy(name: str, settings: WorkerSettings) -> Outcome:
    trial = TRIALS[name]
    workload = TrialWorkload.mixed(trial.spec, whole_model=True, brief=True)
    found = workload.run(start(trial, workload, settings))
    return _judge(found, plain_logits(workload), tolerance(trial, settings))


def in_two_batchings(name: str, settings: WorkerSettings) -> Outcome:
    trial = TRIALS[name]
    workload = workload_of(trial, settings)
    executor = start(trial, workload, settings)
    together, alone = workload.run(executor), workload.one_by_one().run(executor)
    if differing := np.count_nonzero((together != alone).any(1)):
        return Outcome(Status.WRONG, f"{differing} of {len(alone)} rows have other bits in another batch")
    return Outcome(Status.OK, "the same bits")


def across_ranks(name: str, settings: WorkerSettings) -> Outcome:
    """Makes this process rank 0 for the rest of its life."""
    ranks = settings.tensor_parallel
    attention = replace(ATTENTION, heads=ATTENTION.heads * ranks, kv_heads=ATTENTION.kv_heads * ranks)
    trial = replace(TRIALS[name], spec=tiny_spec(attention, feed_forward=replace(MLP, size=MLP.size * ranks)))
    workload, device = workload_of(trial, settings), open_device(trial.spec, settings)
    device.compile()
    device.read(TrialWeights(trial.spec))
    device.start(workload.page_counts)
    found = workload.run(device)
    device.release()
    return _judge(found, _reference_logits(trial, workload, settings), tolerance(trial, settings))


def workload_of(trial: Trial, settings: WorkerSettings) -> TrialWorkload:
    workload = TrialWorkload.mixed(trial.spec, whole_model=not trial.probe, brief=is_interpreted(settings))
    return replace(workload, adapted=trial.adapted)


def is_interpreted(settings: WorkerSettings) -> bool:
    return (settings.backend, settings.device) == ("triton", "cpu")


def start(trial: Trial, workload: TrialWorkload, settings: WorkerSettings) -> Executor:
    backend = open_backend(trial.spec, settings)
    backend.compile()
    model = build_model(trial, backend.store())
    if not trial.adapted:
        return backend.executor(model, workload.page_counts, workload.state_count)
    assert isinstance(model, Decoder)
    most_rank = max(_ADAPTER_RANKS)
    layout = AdapterLayout(trial.spec, len(_ADAPTER_RANKS), RankLimits(most_rank, most_rank))
    room = layout.room(model.weights)
    executor = backend.executor(model, workload.page_counts, workload.state_count, room)
    for slot, rank in enumerate(_ADAPTER_RANKS):
        adapter = random_adapter(trial.spec, rank)
        executor.load_adapter(slot, layout.updates(adapter), layout.stack_updates(adapter))
    return executor


def build_model(trial: Trial, store: WeightStore[Any, Any]) -> ForwardPass[Any, Any]:
    spec = trial.spec
    weights = QuantizedTrialWeights(spec, trial.form) if trial.form else TrialWeights(spec)
    if not trial.probe:
        return Decoder(spec, weights, store)
    return _ProbedModel(spec, load_weights(spec, weights, store, None), trial.probe)


@dataclass(frozen=True)
class _ProbedModel:
    spec: ModelSpec
    weights: Weights
    probe: Probe

    def forward(self, operations: Ops) -> Any:
        embedded = operations.embed(self.weights.embedding, self.spec.embedding_scale)
        return self.probe(operations, embedded, self.weights)


def _reference_logits(trial: Trial, workload: TrialWorkload, settings: WorkerSettings) -> Tensor:
    """On the CPU, so that a faulty card cannot spoil both sides alike."""
    reference = WorkerSettings(
        backend="reference", device="cpu", threads=settings.threads, kv_cache_dtype=settings.kv_cache_dtype
    )
    return workload.run(start(trial, workload, reference))


def _judge(found: Tensor, expected: Tensor, most: float) -> Outcome:
    error = worst_error(found, expected)
    if not np.isfinite(error):
        return Outcome(Status.WRONG, "its results hold a NaN or an infinity")
    status = Status.OK if error <= most else Status.WRONG
    return Outcome(status, f"off by {error:.1e}, and {most:.1e} is allowed", error / most)
