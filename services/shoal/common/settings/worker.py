"""A worker's settings."""

from dataclasses import dataclass, replace

from shoal.common.errors import SetupError
from shoal.common.settings.flags import flag
from shoal.common.settings.shared import ModelSettings

MAX_EDIT_PASSES = 256


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ModelSettings):
    worker_listen: str = flag(
        "127.0.0.1:0", "Where the worker listens. Port 0 is a free one.", "HOST:PORT", key="cluster_key"
    )
    advertise: str | None = flag(
        None, "Where the scheduler finds this worker. Unset: the address that it joins from.", "HOST:PORT"
    )
    worker_id: str | None = flag(None, "The worker's name. Unset: a unique one, from the host's.", "ID")
    pool: str | None = flag(
        None, "Serve this model beside the cluster's others, under this name. Unset: join by --model.", "NAME"
    )
    device: str = flag("auto", "cpu, cuda, cuda:N, or auto for the best there is.", "DEVICE")
    backend: str = flag(
        "auto",
        "The kernels: auto is cpu on a CPU and triton on a GPU.",
        choices=("auto", "reference", "cpu", "triton"),
    )
    threads: int | None = flag(None, "CPU threads. Unset: the cores that it may use.", "N", least=1)
    context_length: int | None = flag(None, "Serve a shorter context than the model's.", "N", least=2)
    quantize: str | None = flag(
        None, "Round the weights as they load. Unset: keep them as they are.", choices=("int8", "int4", "fp8")
    )
    dtype: str | None = flag(
        None,
        "The type that the triton back end computes in. Unset: the model's own.",
        choices=("bfloat16", "float16", "float32"),
    )
    no_graphs: bool = flag(False, "On a GPU, launch each kernel by itself, without CUDA graphs.")
    no_tuning: bool = flag(False, "On a GPU, keep the kernels' plainest tiles, and time none on the card.")
    deterministic: bool = flag(False, "On a GPU, give a request the same bits in any batch, as a CPU does.")
    kv_cache_dtype: str | None = flag(
        None,
        "The KV cache's type. Unset: 16 bits on a GPU or for a quantized model, and otherwise float32.",
        choices=("float32", "float16", "bfloat16", "int8", "fp8"),
    )
    kv_cache_tokens: int | None = flag(None, "The KV cache's size. Unset: from free memory.", "N", least=16)
    memory_share: float | None = flag(
        None,
        "The share of its GPU's memory that the worker may use. Unset: what is free.",
        "SHARE",
        least=0.01,
        most=1,
    )
    max_running: int | None = flag(
        None, "The most sequences that run at once. Unset: 64 on a CPU, 512 on a GPU.", "N", least=1
    )
    max_step_tokens: int | None = flag(
        None,
        "The most tokens in one forward pass. Unset: 256 on a CPU (1024 for an encoder), 4096 on a GPU.",
        "N",
        least=1,
    )
    adapter_slots: int | None = flag(
        None,
        "How many LoRA adapters can run at once. Unset: 32 on a CPU, 0 on a GPU.",
        "N",
        least=0,
        most=1024,
    )
    max_adapter_rank: int | None = flag(
        None, "The highest rank of an adapter. Unset: 512 on a CPU, 64 on a GPU.", "N", least=1, most=1024
    )
    max_expert_rank: int | None = flag(
        None,
        "The highest rank of an adapter on routed experts. Unset: --max-adapter-rank on a CPU, 0 on a GPU.",
        "N",
        least=0,
        most=1024,
    )
    stream_delay: float = flag(
        0.04, "How long a token may wait to travel with the next.", "SECONDS", least=0, most=1
    )
    stall_timeout: float = flag(
        7.0, "How long a step may make no progress before the worker ends itself.", "SECONDS", least=1
    )
    random_weights: bool = flag(False, "For benchmarks: needs only the config and the tokenizer.")
    tensor_parallel: int = flag(1, "How many devices the worker splits its model over.", "N", least=1)
    speculative_tokens: int | None = flag(
        None, "The most guesses that a sequence checks in a pass; 0 is off. Unset: 7.", "N", least=0, most=64
    )
    draft_model: str | None = flag(
        None,
        "A smaller model with the same vocabulary, whose guesses make streams faster. Answers stay the same.",
        "NAME_OR_FOLDER",
    )
    draft_quantize: str | None = flag(
        None,
        "Round the draft model's weights as they load. Unset: as --quantize.",
        choices=("int8", "int4", "fp8"),
        needs="draft_model",
    )
    diffusion_threshold: float | None = flag(
        None, "A pass fills the open positions more confident than this. Unset: 0.95.", "P", least=0, most=1
    )
    diffusion_edit_threshold: float | None = flag(
        None,
        "A pass rewrites the filled positions more confident than this. Unset: none.",
        "P",
        least=0,
        most=1,
    )
    diffusion_max_edit_passes: int | None = flag(
        None, "Passes for rewriting a full block. Unset: 16.", "N", least=0, most=MAX_EDIT_PASSES
    )
    diffusion_synchronous: bool = flag(False, "Start no block until every open one is done.")
    grammar_backend: str = flag("llguidance", "What enforces constraints.", choices=("llguidance", "none"))
    grammar_timeout: float = flag(
        30.0, "The CPU time that a grammar may take to compile.", "SECONDS", least=0.001
    )
    profile_dir: str | None = flag(
        None, "Where Profile writes. Unset: shoal-profiles in the temporary folder.", "FOLDER"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "\n" in self.model:
            listed = ", ".join(self.model.splitlines())
            raise SetupError(f"--model {listed}: a worker serves one model, so start workers for each")

    def for_draft(self) -> "WorkerSettings | None":
        """The settings with which --draft-model is fetched and sized, as a model by itself."""
        if not self.draft_model:
            return None
        return replace(
            self,
            model=self.draft_model,
            quantize=self.draft_quantize or self.quantize,
            revision=None,
            context_length=None,
            tensor_parallel=1,
            adapter_slots=0,
            max_adapter_rank=None,
            max_expert_rank=None,
            draft_model=None,
            draft_quantize=None,
        )
