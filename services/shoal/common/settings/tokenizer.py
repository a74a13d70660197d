"""The tokenizer service's settings."""

from dataclasses import dataclass, replace

from shoal.common.errors import SetupError
from shoal.common.settings.flags import flag
from shoal.common.settings.shared import DEFAULT_MODEL, ModelSettings, PublicSettings

TOOL_FORMAT_NAMES = (
    *("hermes", "hermes-list", "llama3", "qwen-xml", "gemma4", "harmony", "mistral", "mistral-list"),
    *("deepseek", "deepseek-v3", "kimi", "glm", "lfm2"),
)


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(ModelSettings, PublicSettings):
    model: str = flag(
        DEFAULT_MODEL,
        "A model hub name, a folder, a .gguf file, or REPO:Q4_K_M. Repeat it to serve more.",
        "NAME_OR_FOLDER",
        repeats=True,
    )
    served_model_name: str | None = flag(
        None, "The name that callers use. Repeat it for each --model. Unset: --model.", "NAME", repeats=True
    )
    listen: str = flag(
        "127.0.0.1:50051", "Where the gRPC API, InferenceService, listens.", "HOST:PORT", key="api_key"
    )
    api_key: str | None = flag(
        None,
        "The key that callers must show, over gRPC and HTTP. Repeat it to accept more.",
        "KEY",
        repeats=True,
    )
    scheduler_wait: float = flag(
        120.0, "How long a request waits while the scheduler is away.", "SECONDS", least=0
    )
    http_listen: str = flag("127.0.0.1:8000", "Where the HTTP APIs listen.", "HOST:PORT", key="api_key")
    allowed_origins: str | None = flag(
        None,
        "A site whose pages may call the HTTP APIs, or * for all. Repeat it for more. Unset: none.",
        "ORIGIN",
        repeats=True,
    )
    strict_fields: bool = flag(
        False, "Refuse an HTTP body that has an unknown field, instead of ignoring it."
    )
    chat_template: str | None = flag(None, "A Jinja chat template. Unset: the model's own.", "FILE")
    tool_format: str | None = flag(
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
        for option, values in (("--model", models), ("--served-model-name", names)):
            if twice := next((each for each in values if values.count(each) > 1), None):
                raise SetupError(f"{option} {twice}: it names two of the models")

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
