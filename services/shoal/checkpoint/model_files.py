"""The one reader of a checkpoint, which is a folder or a GGUF file. Nothing else tells the two apart."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.files import Json
from shoal.checkpoint.folder import ModelFolder
from shoal.checkpoint.gguf.model import GgufModel
from shoal.checkpoint.gguf.names import is_gguf
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.sentence_files import SentenceFiles
from shoal.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ModelFiles(Protocol):
    """Gives everything in the form that transformers saves. Whatever is wrong with a file is a SetupError."""

    config_path: Path  # for messages

    def config(self, diffusion: bool) -> Json:
        """config.json. `diffusion` is whether a block size was given, since GGUF has no other sign of it."""

    def generation_config(self) -> Json:
        """generation_config.json, or an empty object."""

    def has_pooling_module(self) -> bool:
        """Whether sentence-transformers would make an embedder of the model, even if it is a decoder."""

    def sentence_files(self) -> SentenceFiles: ...

    def has_tokenizer(self) -> bool: ...

    def tokenizer_config(self) -> Json:
        """tokenizer_config.json, or an empty object."""

    def token_lists(self) -> Json:
        """`model.vocab` and `added_tokens` of tokenizer.json.

        For GGUF, these are much quicker than the whole.
        """

    def tokenizer_json(self) -> str: ...

    def chat_templates(self) -> object:
        """The templates by name, to be compared with another checkpoint's.

        A false value if there are none.
        """

    def load_tokenizer(self) -> "PreTrainedTokenizerBase": ...

    def weight_files(self) -> list[Path]: ...

    def stored_spec(self, spec: ModelSpec) -> ModelSpec:
        """The same model, with its matrices the way round that these files have them."""

    def tensors(self, spec: ModelSpec, progress: ReadProgress) -> dict[str, StoredTensor | EncodedTensor]:
        """Where each parameter is stored, by its name in the stored spec. No values are read."""


def open_model(path: Path) -> ModelFiles:
    """`path` is what `hub.fetch` gives. Nothing is read until it is asked for."""
    return GgufModel(path) if is_gguf(path.name) and not path.is_dir() else ModelFolder(path)
