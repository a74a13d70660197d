"""`shoal inspect`: whether and how a model would run. The services' own code finds every answer."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from shoal.cli.input import settings_flags
from shoal.cli.input.flags import AsJson
from shoal.cli.input.signatures import with_parameters
from shoal.cli.output.terminal import CommandError, print_json, requiring_server_extra
from shoal.common.settings import TokenizerSettings, WorkerSettings, flag_name

if TYPE_CHECKING:
    from shoal.checkpoint.preview import Preview
    from shoal.tokenizer.chat.description import ChatDescription
    from shoal.worker.inspection import MemoryFit, ModelReport

# The flags of `shoal up` that change the answer.
_MODEL_FLAGS = ("revision", "block_size", "mask_token_id")
_CHAT_FLAGS = ("chat_template", "tool_format")
_WORKER_FLAGS = (
    *("device", "backend", "tensor_parallel", "context_length", "quantize", "random_weights"),
    *("kv_cache_dtype", "kv_cache_tokens", "max_running", "max_step_tokens"),
    *("dtype", "no_graphs", "no_tuning", "deterministic", "memory_share"),
    *("adapter_slots", "max_adapter_rank", "max_expert_rank"),
)


def _inspect(model: str, as_json: bool, **flags: Any) -> None:
    """Say whether and how a model would run, without reading its weights."""
    if not model:
        raise CommandError("MODEL is empty")
    values = settings_flags.field_values(flags)
    worker = WorkerSettings(model=model, **{name: values[name] for name in _MODEL_FLAGS + _WORKER_FLAGS})
    tokenizer = TokenizerSettings(model=model, **{name: values[name] for name in _MODEL_FLAGS + _CHAT_FLAGS})
    with requiring_server_extra():
        _examine(worker, tokenizer, as_json)


def _examine(worker: WorkerSettings, tokenizer: TokenizerSettings, as_json: bool) -> None:
    from shoal.checkpoint.preview import open_preview
    from shoal.worker.inspection import Inspection

    with open_preview(worker.source) as preview:
        inspection = Inspection(preview, worker)
        # A config by itself, or a folder without weights, only describes a model. It need not fit here.
        is_servable = preview.is_whole or (worker.random_weights and preview.path is not None)
        chat = _describe_chat(preview, tokenizer, is_servable)
    unchecked = inspection.unchecked()
    unchecked += [] if chat else ["the tokenizer and the chat template"]
    unchecked += [] if is_servable else ["whether it fits in free memory"]
    capacity = None
    try:
        capacity = inspection.plan_memory() if is_servable else None
    finally:  # The sizes are of most use where the model does not fit.
        if as_json:
            rest = {"chat": chat and chat._asdict(), "capacity": capacity, "unchecked": unchecked}
            print_json(asdict(inspection.report) | rest)
        else:
            for label, text in _rows(inspection.report, chat, capacity, unchecked):
                print(f"{label:17}{text}", flush=True)


def _describe_chat(
    preview: "Preview", settings: TokenizerSettings, needs_tokenizer: bool
) -> "ChatDescription | None":
    """None if there is no tokenizer."""
    if not (preview.path and (needs_tokenizer or preview.files.has_tokenizer())):
        if given := [name for name in _CHAT_FLAGS if getattr(settings, name)]:
            raise CommandError(f"{flag_name(given[0])} needs a tokenizer, and {settings.model} has none")
        return None
    from shoal.checkpoint.tokenizer.loading import hide_torch_from_transformers

    hide_torch_from_transformers()

    from shoal.tokenizer.chat.description import describe_chat
    from shoal.tokenizer.text.vocabulary import Vocabulary

    tokenizer = Vocabulary(preview.path, settings).tokenizer
    return describe_chat(tokenizer, settings.tool_format, settings.chat_template)


def _rows(
    report: "ModelReport", chat: "ChatDescription | None", capacity: "MemoryFit | None", unchecked: list[str]
) -> Iterator[tuple[str, str]]:
    yield "Family", report.family
    for label, kinds in (("Layers", report.mixers), ("Feed-forward", report.feed_forwards)):
        yield label, "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
    yield "Context", f"{report.context_length:,} tokens"
    yield "Parameters", f"{report.parameters:,}"
    # Norms are often in a format of their own, which is not worth naming.
    formats = {name: share for name, share in report.weight_formats.items() if share >= 0.01}
    shares = [f"{name} ({share:.0%})" for name, share in formats.items()]
    yield "Weight format", ", ".join(shares if len(formats) > 1 else formats)
    if pooling := report.pooling:
        vector = f"{pooling.dimensions:,} dimensions" + ", normalised" * pooling.normalised
        yield (
            "Gives",
            "a score for a pair of texts" if pooling.kind == "reranker" else f"embeddings of {vector}",
        )
        yield "Pooling", pooling.mode
        yield "Prompts", ", ".join(pooling.prompts) or "none"
    elif chat and chat.has_template:
        yield "Tool format", chat.tool_format or "none in the template, so Shoal describes tools itself"
        yield "Reasoning", chat.reasoning_format or "none"
    else:
        yield "Tool format", "none: without a chat template, it takes no chats" if chat else "unknown"
    each_rank = f"; the sizes are for each of {report.ranks} ranks" * (report.ranks > 1)
    yield "Back end", report.backend + each_rank
    yield "Weights", _size(report.weight_bytes) + ", estimated from the config" * report.weights_estimated
    for group in report.cache_groups:
        tokens = f"each of a sequence's last {group.window:,} tokens" if group.window else "each token"
        layers = f"{group.layers} layer{'s' * (group.layers != 1)}"
        yield "KV cache", f"{_size(group.bytes_per_token)} for {tokens}, in {layers}"
    if report.state_bytes:
        yield "Recurrent state", f"{_size(report.state_bytes)} for each sequence or snapshot"
    if report.adapter_bytes:
        yield "Adapter slots", f"{_size(report.adapter_bytes)} for {report.adapter_slots}"
    if capacity:
        states = f" and {capacity.recurrent_states:,} recurrent states" * bool(capacity.recurrent_states)
        yield "Runs here with", f"a KV cache of {capacity.kv_cache_tokens:,} tokens{states}"
    if unchecked:
        yield "Not checked", "; ".join(unchecked)


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count} bytes"


def _parameters() -> list[inspect.Parameter]:
    keyword, every = (
        inspect.Parameter.KEYWORD_ONLY,
        settings_flags.fields_of(TokenizerSettings, WorkerSettings),
    )
    model = Argument(metavar="MODEL", help="Whatever --model takes, or a config file of any name.")
    return [
        inspect.Parameter("model", keyword, annotation=Annotated[str, model]),
        *(settings_flags.parameter(every[name]) for name in _MODEL_FLAGS + _CHAT_FLAGS + _WORKER_FLAGS),
        inspect.Parameter("as_json", keyword, default=False, annotation=AsJson),
    ]


inspect_model = with_parameters(_inspect, _parameters())
