"""An adapter's config, as PEFT saves it. Any option that is set and not known to be harmless is refused."""

import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]

from shoal.checkpoint.files import faults_in, read_json
from shoal.common.errors import SetupError
from shoal.models.config import ModelConfig

_APPLIED = {"peft_type", "task_type", "bias", "init_lora_weights", "target_parameters"}
_APPLIED |= {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These choose the layers, and the adapter's tensors show the result.
_TARGETING = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
# These describe the training, or have a meaning only beside an option that is refused.
_DESCRIPTIVE = {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"}
_DESCRIPTIVE |= {"lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"}
_DESCRIPTIVE |= {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # They leave the base's weights as they are.
_ADVICE = {
    "use_dora": "merge the adapter into its base model",
    "modules_to_save": "it replaces whole layers, so merge the adapter into its base model",
}
_LARGEST_ALPHA = 1e9
_MOST_REPEATS = 1000
_MATCHING_SECONDS = 10.0  # A pattern is a regular expression, which could otherwise run for ever.


class Scaling(NamedTuple):
    rank: int
    scale: float


class LoraConfig:
    def __init__(self, path: Path) -> None:
        self._path, fields = path, read_json(path)
        config = ModelConfig(fields)
        with faults_in(path):
            _refuse_other_features(fields)
            self._rank, self._alpha = config.count("r", 8), _alpha("lora_alpha", config.get("lora_alpha", 8))
            self._ranks = {
                _compiled("rank_pattern", key): ModelConfig({"rank_pattern": value}).count("rank_pattern")
                for key, value in config.nested("rank_pattern").items()
            }
            self._alphas = {
                _compiled("alpha_pattern", key): _alpha("alpha_pattern", value)
                for key, value in config.nested("alpha_pattern").items()
            }
            self._parameters = _name_endings("target_parameters", config.get("target_parameters", []))
        self._is_stabilised = config.flag("use_rslora")

    def targets_parameter(self, name: str) -> bool:
        """Whether the adapter was trained on this parameter itself, rather than on a module that holds it."""
        return f".{name}".endswith(self._parameters)

    def scalings(self, modules: Iterable[str]) -> dict[str, Scaling]:
        """The rank and scale of each module or parameter, by its name in training.

        The first pattern that matches a name decides.
        """
        deadline = time.monotonic() + _MATCHING_SECONDS

        def look_up(module: str, patterns: Mapping[regex.Pattern[str], float], usual: float) -> float:
            for pattern, value in patterns.items():
                if pattern.match(module, timeout=max(0, deadline - time.monotonic()), concurrent=True):
                    return value
            return usual

        def scaling(module: str) -> Scaling:
            rank, alpha = look_up(module, self._ranks, self._rank), look_up(module, self._alphas, self._alpha)
            return Scaling(int(rank), alpha / (math.sqrt(rank) if self._is_stabilised else rank))

        try:
            return {module: scaling(module) for module in modules}
        except TimeoutError:
            raise SetupError(
                f"{self._path}: rank_pattern and alpha_pattern take over {_MATCHING_SECONDS:g} s to match"
            ) from None


def _refuse_other_features(fields: Mapping[str, Any]) -> None:
    config = ModelConfig(fields)
    if not config.has("peft_type"):
        raise ValueError("peft_type is missing, so this is not the config of a PEFT adapter")
    config.require(peft_type="LORA", task_type="CAUSAL_LM", bias="none")
    if (init := config.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise ValueError(
            f"init_lora_weights {init!r} is not supported, since the adapter may belong to changed base"
            " weights; have PEFT save it as plain LoRA, with path_initial_model_for_weight_conversion"
        )
    for key in sorted(fields.keys() - _APPLIED - _TARGETING - _DESCRIPTIVE):
        if config.flag(key):
            raise ValueError(f"{key} is not supported" + (f"; {_ADVICE[key]}" if key in _ADVICE else ""))


def _name_endings(key: str, names: object) -> tuple[str, ...]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of names, not {names!r}")
    return tuple(f".{name}" for name in names)


def _alpha(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < _LARGEST_ALPHA:
        raise ValueError(f"{key} must be a number below {_LARGEST_ALPHA:g}, not {value!r}")
    return value


def _compiled(key: str, pattern: str) -> regex.Pattern[str]:
    """As in PEFT, a pattern must fit the end of a module's name, from a dot or from the start."""
    try:
        # The library writes out each counted repeat as it compiles, which no timeout bounds.
        if math.prod(int(count) + 1 for count in regex.findall(r"\{([0-9]+)", pattern)) > _MOST_REPEATS:
            raise regex.error("it has too many repeats")
        return regex.compile(rf"(.*\.)?({pattern})$")
    except (regex.error, RecursionError) as error:
        raise ValueError(
            f"{pattern!r} in {key} is not a regular expression that can be used: {error}"
        ) from None
