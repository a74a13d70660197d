"""The files in which sentence-transformers says how a model becomes an embedder or a reranker.

modules.json lists the steps from a text to its vector, and each step may have a config of its own. Whatever
would make that library's answer differ from Shoal's is refused by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shoal.checkpoint.files import faults_in, is_file_name, read_json, read_json_value
from shoal.common.errors import SetupError
from shoal.common.pooling import PoolingMode
from shoal.models.config import ModelConfig

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
# The Transformer module's config. The library's first releases named it for the architecture.
INPUT_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))

_MODULE_LISTS = (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_MODES = {
    "cls": PoolingMode.FIRST,
    "lasttoken": PoolingMode.LAST,
    "mean": PoolingMode.MEAN,
    "max": PoolingMode.MAX,
}
# Before version 5.4, each mode had a flag of its own, which was named "pooling_mode_" and then this.
_OLD_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


@dataclass(frozen=True, kw_only=True)
class SentenceFiles:
    """The defaults are for a checkpoint that has none of the files."""

    mode: PoolingMode | None = None  # None without a Pooling module
    pools_prompt: bool = True
    normalises: bool = False
    longest_input: int | None = None  # in tokens
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    activation: str | None = None  # the class that a reranker's logit passes through


def has_pooling_module(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def read_sentence_files(folder: Path) -> SentenceFiles:
    if not (modules := _modules(folder)):  # The library then ignores its other files too.
        return SentenceFiles()
    kinds, subfolders = [kind for kind, _ in modules], dict(modules)
    with faults_in(folder / MODULES_FILE):
        if others := [kind for kind in kinds if kind not in _MODULE_LISTS[-1]]:
            raise ValueError(f"the module {others[0]} is not supported, only {', '.join(_MODULE_LISTS[-1])}")
        if kinds not in _MODULE_LISTS:
            raise ValueError(f"the modules must be in the order {', '.join(_MODULE_LISTS[-1])}")
        if subfolder := subfolders["Transformer"]:
            raise ValueError(
                f"a Transformer in a subfolder is not supported; move the files of {subfolder} up"
            )
    mode, pools_prompt = None, True
    if "Pooling" in subfolders:
        with faults_in(path := folder / subfolders["Pooling"] / "config.json"):
            pooling = read_json(path)
            mode, pools_prompt = _mode(pooling), bool(pooling.get("include_prompt", True))
    if subfolder := subfolders.get("Normalize", ""):
        with faults_in(path := folder / subfolder / "config.json"):
            names = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
            ModelConfig(read_json(path, optional=True)).require(**names)
    path = next((folder / name for name in INPUT_FILES if (folder / name).exists()), folder / INPUT_FILES[0])
    with faults_in(path):
        inputs = ModelConfig(read_json(path, optional=True))
        longest_input = _longest_input(inputs)
        _require_plain_text(inputs)
    with faults_in(path := folder / MODEL_FILE):
        model = ModelConfig(read_json(path, optional=True))
        model.require(model_type="SentenceTransformer" if mode else "CrossEncoder")
        model.refuse("truncate_dim")
        return SentenceFiles(
            mode=mode,
            pools_prompt=pools_prompt,
            normalises="Normalize" in kinds,
            longest_input=longest_input,
            lower_case=inputs.flag("do_lower_case"),
            prompts=_prompts(model),
            default_prompt_name=model.get("default_prompt_name"),
            activation=model.get("activation_fn"),
        )


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and its subfolder. Only the library's own classes lose their package's name."""
    if not (path := folder / MODULES_FILE).is_symlink() and not path.exists():
        return []
    entries, modules = read_json_value(path), []
    for entry in entries if isinstance(entries, list) and entries else [None]:
        match entry:
            case {"type": str(kind), "path": str(subfolder)} if is_file_name(subfolder) and subfolder != "..":
                is_own = kind.startswith("sentence_transformers.")
                modules.append((kind.rpartition(".")[2] if is_own else kind, subfolder))
            case _:
                raise SetupError(f"{path} must list modules, each with a type and the name of a subfolder")
    return modules


def _mode(pooling: Mapping[str, object]) -> PoolingMode:
    flagged = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_")]
    old = [_OLD_MODE_NAMES.get(name, name) for name in flagged if pooling[f"pooling_mode_{name}"]]
    named = pooling.get("pooling_mode") or old or "mean"
    first, *others = named if isinstance(named, list) else [named]
    if others:
        raise ValueError(f"several pooling modes at once ({first}, {others[0]}) are not supported")
    return ModelConfig({"pooling_mode": first}).choice("pooling_mode", _MODES)


def _longest_input(inputs: ModelConfig) -> int | None:
    options = inputs.nested("processor_kwargs") | inputs.nested("tokenizer_args")
    if others := sorted(options.keys() - {"model_max_length", "padding_side", "trust_remote_code"}):
        raise ValueError(f"the tokenizer's option {others[0]} is not supported")
    return ModelConfig(options).count("model_max_length", 0) or inputs.count("max_seq_length", 0) or None


def _require_plain_text(inputs: ModelConfig) -> None:
    """The text must go through the tokenizer and the model's layers, and through nothing else."""
    inputs.refuse("processing_kwargs", "query_length", "document_length", "query_expansion")
    inputs.refuse("config_args", "config_kwargs", "tokenizer_name_or_path")
    output = inputs.choice("transformer_task", _TASKS, "feature-extraction")
    modalities = ModelConfig(inputs.nested("modality_config"))
    if modalities.has("message"):
        raise ValueError("the modality 'message', which puts each text in a chat template, is not supported")
    ModelConfig(modalities.nested("text")).require(method="forward", method_output_name=output)


def _prompts(model: ModelConfig) -> dict[str, str]:
    prompts = {name: "" if text is None else text for name, text in model.nested("prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise ValueError("each of the prompts must be a string")
    if (default := model.get("default_prompt_name")) not in (None, *prompts):
        raise ValueError(f"default_prompt_name {default!r} is not one of the prompts")
    return prompts
