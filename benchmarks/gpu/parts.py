"""What each part compares. To stay under ten minutes, none starts more than two workers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks.gpu import traffic
from benchmarks.gpu.baseline import measure_encoding, measure_generate, measure_generate_batch
from benchmarks.gpu.cluster import ADAPTER_RANK, measure_cluster, measure_embeddings
from benchmarks.gpu.engine import measure_engine
from benchmarks.gpu.measurement import Setup, Speeds
from benchmarks.gpu.models import ENCODER, LLAMA, MIXTURE, Model
from benchmarks.gpu.traffic import FEW_STREAMS, LONG, ONE_STREAM, SHORT, Traffic


@dataclass(frozen=True)
class Contender:
    name: str
    measure: Callable[[Setup], Speeds] = measure_cluster
    model: Model = LLAMA
    flags: dict[str, object] = field(default_factory=dict, compare=False)  # of the worker


class Comparison(NamedTuple):
    contender: Contender
    traffic: Traffic
    baseline: Contender
    baseline_traffic: Traffic
    goal: str = ""  # on an H100: output tokens/s, or a share of the baseline's


def _against(contender: Contender, baseline: Contender, *kinds: Traffic, goals=()) -> list[Comparison]:
    return [Comparison(contender, each, baseline, each, dict(goals).get(each, "")) for each in kinds]


PLAIN = Contender("bfloat16")
FP8 = Contender("fp8", flags={"quantize": "fp8"})
FP8_CACHE = Contender("fp8, fp8 cache", flags={"quantize": "fp8", "kv_cache_dtype": "fp8"})
INT4 = Contender("int4", flags={"quantize": "int4"})
DETERMINISTIC = Contender("deterministic", flags={"deterministic": True})
SLOTS = Contender("32 slots", flags={"adapter_slots": 32, "max_adapter_rank": ADAPTER_RANK})
EMBEDDER = Contender("embedder", measure_embeddings, ENCODER)
ENCODING = Contender("transformers", measure_encoding, ENCODER)
ENGINE = Contender("bare engine", measure_engine)
GENERATE = Contender("generate", measure_generate)
GENERATE_BATCH = Contender("generate_batch", measure_generate_batch)
EXPERTS, FP8_EXPERTS, GENERATE_EXPERTS = (replace(each, model=MIXTURE) for each in (PLAIN, FP8, GENERATE))

_GOALS = {ONE_STREAM: "160", SHORT: "16,200", LONG: "7,800"}
_FP8_GOALS = {SHORT: "28,400"}
_SHARES = dict.fromkeys((ONE_STREAM, SHORT), "80%")
_FEWER_LONG = replace(LONG, name="1,000/1,000, 512 requests", requests=512)
_ONE_ADAPTED = replace(ONE_STREAM, name="one stream, one adapter", adapters=1)
_FEW_ADAPTED = replace(FEW_STREAMS, name="32 streams, 32 adapters", adapters=32)
_SHORT_ADAPTED = replace(SHORT, name="128/128, 32 adapters", adapters=32)

PARTS = {
    "short": [
        *_against(PLAIN, GENERATE, ONE_STREAM, SHORT, goals=_GOALS),
        *_against(PLAIN, GENERATE_BATCH, ONE_STREAM, SHORT, goals=_GOALS),
    ],
    "long": [
        *_against(PLAIN, GENERATE, LONG, goals=_GOALS),
        *_against(PLAIN, GENERATE_BATCH, LONG, goals=_GOALS),
    ],
    "mixed": [
        Comparison(PLAIN, traffic.MIXED, PLAIN, traffic.EVEN),
        Comparison(PLAIN, traffic.MIXED_TURNS, PLAIN, traffic.EVEN_TURNS),
        Comparison(PLAIN, traffic.ONE_LONG, PLAIN, traffic.ALL_SHORT),
    ],
    "prefix": [Comparison(PLAIN, traffic.HITS, PLAIN, traffic.NO_HITS)],
    "fp8": _against(FP8, PLAIN, ONE_STREAM, FEW_STREAMS, SHORT, goals=_FP8_GOALS),
    "fp8-cache": _against(FP8_CACHE, FP8, SHORT, _FEWER_LONG, goals=_FP8_GOALS),
    "int4": _against(INT4, PLAIN, ONE_STREAM, FEW_STREAMS, SHORT),
    "deterministic": _against(DETERMINISTIC, PLAIN, ONE_STREAM, SHORT, goals=_SHARES),
    "experts": _against(EXPERTS, GENERATE_EXPERTS, ONE_STREAM, FEW_STREAMS, SHORT),
    "fp8-experts": _against(FP8_EXPERTS, GENERATE_EXPERTS, ONE_STREAM, FEW_STREAMS, SHORT),
    "adapters": [
        Comparison(SLOTS, _ONE_ADAPTED, SLOTS, ONE_STREAM),
        Comparison(SLOTS, _FEW_ADAPTED, SLOTS, FEW_STREAMS, "80%"),
        Comparison(SLOTS, _SHORT_ADAPTED, SLOTS, SHORT),
        Comparison(SLOTS, FEW_STREAMS, PLAIN, FEW_STREAMS, "100%"),
    ],
    "embeddings": _against(EMBEDDER, ENCODING, traffic.TEXTS),
    "engine": _against(PLAIN, ENGINE, ONE_STREAM, SHORT),
}


def plan_runs(comparisons: list[Comparison]) -> dict[Contender, list[Traffic]]:
    """Each contender starts once, and takes each kind of traffic once. The baselines come last."""
    runs: dict[Contender, list[Traffic]] = {}
    pairs = [(each.contender, each.traffic) for each in comparisons]
    pairs += [(each.baseline, each.baseline_traffic) for each in comparisons]
    for contender, kind in dict.fromkeys(pairs):
        runs.setdefault(contender, []).append(kind)
    return runs
