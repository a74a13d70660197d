"""The order and the headings under which `--help` and docs/configuration.md list the services' flags."""

from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

MAIN_HEADING = "Main options"

# For each command, the flags that most people need. Flags are named here as the settings' fields are.
_MAIN_FLAGS = {
    "up": (
        *("model", "draft_model", "quantize", "served_model_name", "context_length", "kv_cache_tokens"),
        *("workers", "device", "threads", "http_listen", "listen", "api_key"),
    ),
    "tokenizer": (
        *("model", "served_model_name", "http_listen", "listen", "api_key", "scheduler", "cluster_key"),
    ),
    "scheduler": ("scheduler_listen", "cluster_key", "admin_listen", "admin_key", "state_dir"),
    "worker": (
        *("model", "draft_model", "quantize", "context_length", "kv_cache_tokens", "device", "threads"),
        *("pool", "scheduler", "worker_listen", "cluster_key"),
    ),
}

# Each setting stands under one heading. A command lists it there unless it is one of its main flags.
TOPICS = {
    "Model": ("model", "served_model_name", "revision", "quantize", "chat_template", "tool_format", "pool"),
    "Memory": ("context_length", "kv_cache_tokens", "kv_cache_dtype", "memory_share"),
    "Devices and kernels": (
        *("device", "threads", "tensor_parallel", "backend", "dtype"),
        *("deterministic", "no_graphs", "no_tuning"),
    ),
    "Speculation": ("draft_model", "draft_quantize", "speculative_tokens"),
    "LoRA adapters": ("adapter_slots", "max_adapter_rank", "max_expert_rank"),
    "Constrained output": ("grammar_backend", "grammar_timeout"),
    "Diffusion models": (
        *("block_size", "mask_token_id", "diffusion_threshold", "diffusion_edit_threshold"),
        *("diffusion_max_edit_passes", "diffusion_synchronous"),
    ),
    "Access for callers": (
        *("http_listen", "listen", "api_key", "admin_listen", "admin_key", "tls_cert", "tls_key"),
        *("allowed_origins", "strict_fields", "trust_network"),
    ),
    "Between the services": (
        *("scheduler", "scheduler_listen", "worker_listen", "advertise", "worker_id", "cluster_key"),
        *("cluster_tls_ca", "cluster_tls_cert", "cluster_tls_key", "cluster_tls_name"),
    ),
    "Queue and routing": ("max_queue", "max_queue_tokens", "ageing", "routing", "rebalance"),
    "Batching": (
        *("max_running", "max_step_tokens", "stream_delay"),
        *("max_batch_size", "max_batch_tokens", "batch_wait_timeout", "max_concurrent_batches"),
    ),
    "Restarts and timeouts": ("state_dir", "drain_timeout", "scheduler_wait", "worker_wait", "stall_timeout"),
    "Logs and measurement": ("log_level", "log_format", "metrics_listen", "profile_dir", "random_weights"),
}


def group_flags(command: str, flags: Collection[str]) -> dict[str, list[str]]:
    """A command's flags by heading, in the order in which to show them. No group is empty."""
    main = _MAIN_FLAGS[command]
    groups = {MAIN_HEADING: list(main)}
    for heading, names in TOPICS.items():
        groups[heading] = [name for name in names if name in flags and name not in main]
    listed = {name for names in groups.values() for name in names}
    groups["Other options"] = [name for name in flags if name not in listed]
    return {heading: names for heading, names in groups.items() if names}


class GroupedHelpCommand(TyperCommand):
    """Lists its flags under headings. Typer groups flags only in its rich help, which Shoal turns off."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {str(flag.name): flag.get_help_record(ctx) for flag in self.get_params(ctx)}
        for heading, names in group_flags(str(self.name), records).items():
            with formatter.section(heading):
                formatter.write_dl([records[name] for name in names])
