"""Every service's settings. Each field is a flag, and a variable: `--max-queue` is `SHOAL_MAX_QUEUE`.

The command builds its options from these classes, so this module stays quick to import.
"""

import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from shoal.common.addresses import is_loopback, split_address
from shoal.common.errors import SetupError

T = TypeVar("T")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_SCHEDULER = "127.0.0.1:50053"
MAX_EDIT_PASSES = 256
TOOL_FORMAT_NAMES = (
    *("hermes", "hermes-list", "llama3", "qwen-xml", "gemma4", "harmony", "mistral", "mistral-list"),
    *("deepseek", "deepseek-v3", "kimi", "glm", "lfm2"),
)
_INT32_MAX = 2**31 - 1
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII | re.IGNORECASE)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(default: T, help: str, metavar: str | None = None, **rules: Any) -> T:
    """Declares a setting. Its rules are `least`, `most`, `choices`, `needs`, `key` and `repeats`.

    `needs` names a field that must be set too, and `key` the field with the key that guards this port.
    A flag that `repeats` may be given several times. Its field holds the values, one on each line.
    """
    return field(default=default, repr=metavar != "KEY", metadata={"help": help, "metavar": metavar, **rules})


@dataclass(frozen=True, kw_only=True)
class Settings:
    cluster_key: str | None = _flag(
        None,
        "The key that the services show each other. Repeat it to accept more; the first is shown.",
        "KEY",
        repeats=True,
    )
    cluster_tls_ca: str | None = _flag(
        None,
        "Turns on mutual TLS between services: who signs their certificates.",
        "FILE",
        needs="cluster_tls_cert",
    )
    cluster_tls_cert: str | None = _flag(None, "This service's certificate.", "FILE", needs="cluster_tls_key")
    cluster_tls_key: str | None = _flag(
        None, "That certificate's private key.", "FILE", needs="cluster_tls_ca"
    )
    cluster_tls_name: str = _flag("shoal", "The DNS name that every service's certificate holds.", "NAME")
    trust_network: bool = _flag(False, "Allow ports beyond loopback without their keys.")
    log_level: str = _flag("info", "How much to log.", choices=("debug", "info", "warning", "error"))
    log_format: str = _flag("text", "How log lines are written.", choices=("text", "json"))
    drain_timeout: float = _flag(
        30.0, "How long running requests may go on after SIGTERM.", "SECONDS", least=0
    )
    metrics_listen: str | None = _flag(
        None, "Where Prometheus finds metrics. Unset: off.", "HOST:PORT", key="cluster_key"
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None:
                try:
                    for one in value.split("\n") if each.metadata.get("repeats") else [value]:
                        self._check(one, **each.metadata)
                except ValueError as error:
                    shown = "" if each.metadata["metavar"] == "KEY" else f" {one}"
                    raise SetupError(f"{flag_name(each.name)}{shown}: {error}") from None

    def _check(self, value: Any, metavar: str | None, **rules: Any) -> None:
        if "choices" in rules and value not in rules["choices"]:
            raise ValueError(f"choose one of {', '.join(rules['choices'])}")
        most = rules.get("most", _INT32_MAX)
        if "least" in rules and not (math.isfinite(value) and rules["least"] <= value <= most):
            raise ValueError(f"must be between {rules['least']} and {most:,}")
        if "needs" in rules and not getattr(self, rules["needs"]):
            raise ValueError(f"it needs {flag_name(rules['needs'])} too")
        if metavar == "KEY" and not re.fullmatch(r"[!-~]+", value):
            raise ValueError("a key is printable ASCII without spaces")
        if metavar == "ORIGIN" and not _ORIGIN.fullmatch(value):
            raise ValueError("write an origin as SCHEME://HOST[:PORT], such as http://localhost:3000, or *")
        if metavar == "HOST:PORT":
            host, _ = split_address(value)
            key = rules.get("key")
            if key and not (is_loopback(host) or getattr(self, key) or self.trust_network):
                raise ValueError(f"a port beyond loopback needs {flag_name(key)} or --trust-network")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    model: str = _flag(
        DEFAULT_MODEL, "A model hub name, a folder, a .gguf file, or REPO:Q4_K_M.", "NAME_OR_FOLDER"
    )
    revision: str | None = _flag(None, "The hub model's commit, tag or branch. Unset: main.", "REVISION")
    scheduler: str = _flag(DEFAULT_SCHEDULER, "The scheduler's address.", "HOST:PORT")
    block_size: int | None = _flag(None, "A diffusion model's block. Unset: the model's own.", "N", least=2)
    mask_token_id: int | None = _flag(None, "Its mask token. Unset: the model's own.", "ID", least=0)

    @property
    def source(self) -> str:
        """The model and its revision, as `hub.fetch` takes them."""
        return f"{self.model}@{self.revision}" if self.revision else self.model


@dataclass(frozen=True, kw_only=True)
class PublicSettings(Settings):
    tls_cert: str | None = _flag(None, "Turns on TLS for callers: a PEM chain.", "FILE", needs="tls_key")
    tls_key: str | None = _flag(None, "That certificate's private key.", "FILE", needs="tls_cert")


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(ModelSettings, PublicSettings):
    model: str = _flag(
        DEFAULT_MODEL,
        "A model hub name, a folder, a .gguf file, or REPO:Q4_K_M. Repeat it to serve more.",
        "NAME_OR_FOLDER",
        repeats=True,
    )
    served_model_name: str | None = _flag(
        None, "The name that callers use. Repeat it for each --model. Unset: --model.", "NAME", repeats=True
    )
    listen: str = _flag("127.0.0.1:50051", "Where InferenceService listens.", "HOST:PORT", key="api_key")
    api_key: str | None = _flag(
        None,
        "The key that callers of InferenceService must show. Repeat it to accept more.",
        "KEY",
        repeats=True,
    )
    scheduler_wait: float = _flag(
        120.0, "How long a request waits while the scheduler is away.", "SECONDS", least=0
    )
    http_listen: str = _flag("127.0.0.1:8000", "Where the HTTP APIs listen.", "HOST:PORT", key="api_key")
    allowed_origins: str | None = _flag(
        None,
        "A site whose pages may call those APIs, or * for all. Repeat it for more. Unset: none.",
        "ORIGIN",
        repeats=True,
    )
    strict_fields: bool = _flag(
        False, "Refuse an HTTP body that has an unknown field, instead of ignoring it."
    )
    chat_template: str | None = _flag(None, "A Jinja chat template. Unset: the model's own.", "FILE")
    tool_format: str | None = _flag(
        None,
        "How the model writes tool calls. Unset: as its template does.",
        "FORMAT",
        choices=TOOL_FORMAT_NAMES,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        models, names = self.model.split("\n"), self._served_names()
        if len(names) > len(models):
            raise SetupError(
                f"--served-model-name is given {len(names)} times, and --model only {len(models)}"
            )
        for flag, values in (("--model", models), ("--served-model-name", names)):
            if twice := next((each for each in values if values.count(each) > 1), None):
                raise SetupError(f"{flag} {twice}: it names two of the models")

    def each_model(self) -> list["TokenizerSettings"]:
        """The settings for each --model by itself. A flag that describes one model describes the first."""
        pairs = zip(self.model.split("\n"), self._served_names(), strict=True)
        first, *others = (replace(self, model=model, served_model_name=name) for model, name in pairs)
        return [first, *(each.without_model_flags() for each in others)]

    def without_model_flags(self) -> "TokenizerSettings":
        return replace(
            self, revision=None, block_size=None, mask_token_id=None, chat_template=None, tool_format=None
        )

    def _served_names(self) -> list[str]:
        given = self.served_model_name.split("\n") if self.served_model_name else []
        return given + self.model.split("\n")[len(given) :]


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(PublicSettings):
    admin_listen: str = _flag("127.0.0.1:50052", "Where AdminService listens.", "HOST:PORT", key="admin_key")
    admin_key: str | None = _flag(
        None, "The key that callers of AdminService must show. Repeat it to accept more.", "KEY", repeats=True
    )
    scheduler_listen: str = _flag(
        DEFAULT_SCHEDULER,
        "Where the scheduler listens for the other services.",
        "HOST:PORT",
        key="cluster_key",
    )
    max_queue: int = _flag(10_000, "The most requests that wait in the queue.", "N", least=1)
    max_queue_tokens: int = _flag(50_000_000, "The most prompt tokens that wait in the queue.", "N", least=1)
    routing: str = _flag(
        "cache", "Weigh cached prefixes against load, or load alone.", choices=("cache", "load")
    )
    rebalance: bool = _flag(True, "Move waiting requests and running streams to workers with time for them.")
    ageing: float = _flag(60.0, "How long a wait is worth one level of priority.", "SECONDS", least=0.001)
    worker_wait: float = _flag(120.0, "How long a request waits with no worker present.", "SECONDS", least=0)
    max_batch_size: int = _flag(32, "The most requests in one batch to a worker.", "N", least=1)
    max_batch_tokens: int = _flag(16_384, "The most prompt tokens in one batch.", "N", least=1)
    batch_wait_timeout: float = _flag(
        0.002, "How long a batch may wait to fill while its worker is busy.", "SECONDS", least=0
    )
    max_concurrent_batches: int = _flag(2, "Batches sent to a worker that it has not started.", "N", least=1)
    state_dir: str | None = _flag(
        None, "Where weights, pause and limits are remembered. Unset: the user's state folder.", "FOLDER"
    )


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ModelSettings):
    worker_listen: str = _flag(
        "127.0.0.1:0", "Where the worker listens. Port 0 is a free one.", "HOST:PORT", key="cluster_key"
    )
    advertise: str | None = _flag(
        None, "Where the scheduler finds this worker. Unset: the address that it joins from.", "HOST:PORT"
    )
    worker_id: str | None = _flag(None, "The worker's name. Unset: a unique one, from the host's.", "ID")
    pool: str | None = _flag(
        None, "Serve this model beside the cluster's others, under this name. Unset: join by --model.", "NAME"
    )
    device: str = _flag("auto", "cpu, cuda, cuda:N, or auto for the best there is.", "DEVICE")
    backend: str = _flag(
        "auto",
        "The kernels: auto is cpu on a CPU and triton on a GPU.",
        choices=("auto", "reference", "cpu", "triton"),
    )
    threads: int | None = _flag(None, "CPU threads. Unset: the cores that it may use.", "N", least=1)
    context_length: int | None = _flag(None, "Serve a shorter context than the model's.", "N", least=2)
    quantize: str | None = _flag(
        None, "Round the weights as they load. Unset: keep them as they are.", choices=("int8", "int4", "fp8")
    )
    dtype: str | None = _flag(
        None,
        "The type that the triton back end computes in. Unset: the model's own.",
        choices=("bfloat16", "float16", "float32"),
    )
    no_graphs: bool = _flag(False, "On a GPU, launch each kernel by itself, without CUDA graphs.")
    no_tuning: bool = _flag(False, "On a GPU, keep the kernels' plainest tiles, and time none on the card.")
    deterministic: bool = _flag(False, "On a GPU, give a request the same bits in any batch, as a CPU does.")
    kv_cache_dtype: str | None = _flag(
        None,
        "The KV cache's type. Unset: 16 bits on a GPU or for a quantized model, and otherwise float32.",
        choices=("float32", "float16", "bfloat16", "int8", "fp8"),
    )
    kv_cache_tokens: int | None = _flag(None, "The KV cache's size. Unset: from free memory.", "N", least=16)
    memory_share: float | None = _flag(
        None,
        "The share of its GPU's memory that the worker may use. Unset: what is free.",
        "SHARE",
        least=0.01,
        most=1,
    )
    max_running: int | None = _flag(
        None, "The most sequences that run at once. Unset: 64 on a CPU, 512 on a GPU.", "N", least=1
    )
    max_step_tokens: int | None = _flag(
        None,
        "The most tokens in one forward pass. Unset: 256 on a CPU (1024 for an encoder), 4096 on a GPU.",
        "N",
        least=1,
    )
    adapter_slots: int | None = _flag(
        None,
        "How many LoRA adapters can run at once. Unset: 32 on a CPU, 0 on a GPU.",
        "N",
        least=0,
        most=1024,
    )
    max_adapter_rank: int | None = _flag(
        None, "The highest rank of an adapter. Unset: 512 on a CPU, 64 on a GPU.", "N", least=1, most=1024
    )
    max_expert_rank: int | None = _flag(
        None,
        "The highest rank of an adapter on routed experts. Unset: --max-adapter-rank on a CPU, 0 on a GPU.",
        "N",
        least=0,
        most=1024,
    )
    stream_delay: float = _flag(
        0.04, "How long a token may wait to travel with the next.", "SECONDS", least=0, most=1
    )
    stall_timeout: float = _flag(
        7.0, "How long a step may make no progress before the worker ends itself.", "SECONDS", least=1
    )
    random_weights: bool = _flag(False, "For benchmarks: needs only the config and the tokenizer.")
    tensor_parallel: int = _flag(1, "How many devices the worker splits its model over.", "N", least=1)
    speculative_tokens: int | None = _flag(
        None, "The most guesses that a sequence checks in a pass; 0 is off. Unset: 7.", "N", least=0, most=64
    )
    draft_model: str | None = _flag(
        None,
        "A smaller model with the same vocabulary, whose guesses make streams faster. Answers stay the same.",
        "NAME_OR_FOLDER",
    )
    draft_quantize: str | None = _flag(
        None,
        "Round the draft model's weights as they load. Unset: as --quantize.",
        choices=("int8", "int4", "fp8"),
        needs="draft_model",
    )
    diffusion_threshold: float | None = _flag(
        None, "A pass fills the open positions more confident than this. Unset: 0.95.", "P", least=0, most=1
    )
    diffusion_edit_threshold: float | None = _flag(
        None,
        "A pass rewrites the filled positions more confident than this. Unset: none.",
        "P",
        least=0,
        most=1,
    )
    diffusion_max_edit_passes: int | None = _flag(
        None, "Passes for rewriting a full block. Unset: 16.", "N", least=0, most=MAX_EDIT_PASSES
    )
    diffusion_synchronous: bool = _flag(False, "Start no block until every open one is done.")
    grammar_backend: str = _flag("llguidance", "What enforces constraints.", choices=("llguidance", "none"))
    grammar_timeout: float = _flag(
        30.0, "The CPU time that a grammar may take to compile.", "SECONDS", least=0.001
    )
    profile_dir: str | None = _flag(
        None, "Where Profile writes. Unset: shoal-profiles in the temporary folder.", "FOLDER"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "\n" in self.model:
            listed = ", ".join(self.model.splitlines())
            raise SetupError(f"--model {listed}: a worker serves one model, so start workers for each")
