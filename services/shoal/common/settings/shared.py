"""The settings that more than one service takes."""

from dataclasses import dataclass

from shoal.common.settings.flags import check_flags, flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_SCHEDULER = "127.0.0.1:50053"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every service takes."""

    cluster_key: str | None = flag(
        None,
        "The key that the services show each other. Repeat it to accept more; the first is shown.",
        "KEY",
        repeats=True,
    )
    cluster_tls_ca: str | None = flag(
        None,
        "Turns on mutual TLS between services: who signs their certificates.",
        "FILE",
        needs="cluster_tls_cert",
    )
    cluster_tls_cert: str | None = flag(None, "This service's certificate.", "FILE", needs="cluster_tls_key")
    cluster_tls_key: str | None = flag(
        None, "That certificate's private key.", "FILE", needs="cluster_tls_ca"
    )
    cluster_tls_name: str = flag("shoal", "The DNS name that every service's certificate holds.", "NAME")
    trust_network: bool = flag(False, "Allow ports beyond loopback without their keys.")
    log_level: str = flag("info", "How much to log.", choices=("debug", "info", "warning", "error"))
    log_format: str = flag("text", "How log lines are written.", choices=("text", "json"))
    drain_timeout: float = flag(
        30.0, "How long running requests may go on after SIGTERM.", "SECONDS", least=0
    )
    metrics_listen: str | None = flag(
        None, "Where Prometheus finds metrics. Unset: off.", "HOST:PORT", key="cluster_key"
    )

    def __post_init__(self) -> None:
        check_flags(self)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What the services that read a model take: the tokenizer and the worker."""

    model: str = flag(
        DEFAULT_MODEL, "A model hub name, a folder, a .gguf file, or REPO:Q4_K_M.", "NAME_OR_FOLDER"
    )
    revision: str | None = flag(None, "The hub model's commit, tag or branch. Unset: main.", "REVISION")
    scheduler: str = flag(DEFAULT_SCHEDULER, "The scheduler's address.", "HOST:PORT")
    block_size: int | None = flag(None, "A diffusion model's block. Unset: the model's own.", "N", least=2)
    mask_token_id: int | None = flag(
        None, "A diffusion model's mask token. Unset: the model's own.", "ID", least=0
    )

    @property
    def source(self) -> str:
        """The model and its revision, as `hub.fetch` takes them."""
        return f"{self.model}@{self.revision}" if self.revision else self.model


@dataclass(frozen=True, kw_only=True)
class PublicSettings(Settings):
    """What the services that callers connect to take: the tokenizer and the scheduler."""

    tls_cert: str | None = flag(None, "Turns on TLS for callers: a PEM chain.", "FILE", needs="tls_key")
    tls_key: str | None = flag(None, "The private key of --tls-cert.", "FILE", needs="tls_cert")
