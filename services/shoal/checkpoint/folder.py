"""A checkpoint as transformers saves it: a folder of JSON files and safetensors."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.files import Json, read_bytes, read_json, read_text, weight_files
from shoal.checkpoint.gguf.names import files_in, refuse_untagged
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.quantization.tensors import combine_quantized
from shoal.checkpoint.safetensors_file import StoredTensor, list_tensors
from shoal.checkpoint.sentence_files import SentenceFiles, has_pooling_module, read_sentence_files
from shoal.checkpoint.stacked_experts import unstack_experts
from shoal.checkpoint.tokenizer import loading
from shoal.common.errors import SetupError
from shoal.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


class ModelFolder:
    """Implements `ModelFiles`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.config_path = folder, folder / "config.json"

    def config(self, diffusion: bool) -> Json:
        return read_json(self.config_path)

    def generation_config(self) -> Json:
        return read_json(self._folder / "generation_config.json", optional=True)

    def has_pooling_module(self) -> bool:
        return has_pooling_module(self._folder)

    def sentence_files(self) -> SentenceFiles:
        return read_sentence_files(self._folder)

    def has_tokenizer(self) -> bool:
        return loading.has_tokenizer(self._folder)

    def tokenizer_config(self) -> Json:
        return read_json(self._folder / "tokenizer_config.json", optional=True)

    def token_lists(self) -> Json:
        if loading.needs_converting(self._folder):
            return dict(json.loads(self.tokenizer_json()))
        return read_json(self._folder / "tokenizer.json")

    def tokenizer_json(self) -> str:
        if loading.needs_converting(self._folder):
            return loading.converted_tokenizer_json(self._folder)
        return read_text(self._folder / "tokenizer.json")

    def chat_templates(self) -> object:
        """Looks in each place where templates may be, since saving a tokenizer again moves them to files."""
        files = {"default": self._folder / "chat_template.jinja"}
        files |= {path.stem: path for path in self._folder.glob(f"{loading.FURTHER_TEMPLATES}/*.jinja")}
        if present := {name: path for name, path in files.items() if path.exists()}:
            return {name: read_bytes(path).decode(errors="replace") for name, path in present.items()}
        in_config = self.tokenizer_config().get("chat_template")
        match in_config or loading.processor_template(self._folder):
            case list(named):
                return {each.get("name"): each.get("template") for each in named if isinstance(each, dict)}
            case template:
                return template and {"default": template}

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        return loading.load_tokenizer(self._folder)

    def has_weights(self) -> bool:
        """Whether the folder has weights in any format, even one that is refused."""
        return any(any(self._folder.glob(pattern)) for pattern in ("*.safetensors", "*.gguf", *_PICKLES))

    def weight_files(self) -> list[Path]:
        folder = self._folder
        if files := weight_files(folder):
            return files
        refuse_untagged(str(folder), files_in(folder))
        if pickles := [path.name for pattern in _PICKLES for path in sorted(folder.glob(pattern))]:
            raise SetupError(
                f"{folder} has only pickled weights ({pickles[0]}), which can run code;"
                " save them as safetensors"
            )
        raise SetupError(f"{folder}: the weights are missing; there is no .safetensors file")

    def stored_spec(self, spec: ModelSpec) -> ModelSpec:
        return spec

    def tensors(self, spec: ModelSpec, progress: ReadProgress) -> dict[str, StoredTensor | EncodedTensor]:
        stored: dict[str, StoredTensor] = {}
        for path in self.weight_files():
            stored |= list_tensors(path)
            progress.advance()
        stored = unstack_experts(self._folder, stored, spec)
        return {
            spec.names.canonical(name): each
            for name, each in combine_quantized(self._folder, stored, spec).items()
        }
