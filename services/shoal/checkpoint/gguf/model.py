"""A GGUF model, whole or split, in the terms of the files that transformers would save for it."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.files import Json, faults_in, in_one_line
from shoal.checkpoint.gguf.header import GgufHeader, GgufTensor, Strings, read_header
from shoal.checkpoint.gguf.names import part_names
from shoal.checkpoint.gguf.tensors import as_stored, find_parameters
from shoal.checkpoint.gguf.tokenizer import describe_tokenizer
from shoal.checkpoint.gguf.vocabulary import GgufVocabulary, chat_templates, has_vocabulary
from shoal.checkpoint.progress import ReadProgress
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.sentence_files import SentenceFiles
from shoal.common.errors import SetupError
from shoal.models.families import GGUF_ARCHITECTURES
from shoal.models.gguf_architecture import GgufArchitecture
from shoal.models.gguf_metadata import ROPE_TENSORS, GgufMetadata
from shoal.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_ROPE_PAIRS = 4096
# The keys under general.sampling, and their names in generation_config.json.
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_TOKEN_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class GgufModel:
    """Implements `ModelFiles`. `path` may be any part of a split model."""

    def __init__(self, path: Path) -> None:
        self._parts = [path.with_name(name) for name in part_names(path.name)]
        self.config_path = self._parts[0]

    def config(self, diffusion: bool) -> Json:
        with faults_in(self.config_path):
            tokens = self._metadata.get("tokenizer.ggml.tokens")
            shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
            count = tokens.count if isinstance(tokens, Strings) else None
            slowdowns = {name: self._rope_slowdowns(name) for name in ROPE_TENSORS if name in shapes}
            metadata = GgufMetadata(self._metadata, shapes, count, slowdowns)
            return self._architecture().config(metadata, diffusion)

    def generation_config(self) -> Json:
        config: Json = {}
        with faults_in(self.config_path):
            for key, name in _SAMPLING.items():
                if (value := self._metadata.get(f"general.sampling.{key}")) is not None:
                    if type(value) not in (int, float):
                        raise ValueError(f"general.sampling.{key} must be a number")
                    config[name] = value
            if "temperature" in config:
                config["do_sample"] = config["temperature"] > 0
            if self.has_tokenizer():
                stop_ids = self._vocabulary.stop_ids()
                config["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
                config["bos_token_id"] = self._vocabulary.token_id("bos")
            if (suppressed := self._metadata.get("tokenizer.ggml.suppress_tokens")) is not None:
                if not isinstance(suppressed, np.ndarray):
                    raise ValueError("tokenizer.ggml.suppress_tokens must be an array of token ids")
                config["suppress_tokens"] = suppressed.tolist()
        return config

    def has_pooling_module(self) -> bool:
        return False

    def sentence_files(self) -> SentenceFiles:
        return SentenceFiles()

    def has_tokenizer(self) -> bool:
        return has_vocabulary(self._metadata)

    def tokenizer_config(self) -> Json:
        with faults_in(self.config_path):
            ids = {name: self._vocabulary.token_id(role) for role, name in _TOKEN_ROLES.items()}
            return {name: self._vocabulary.spelling(each) for name, each in ids.items() if each is not None}

    def token_lists(self) -> Json:
        with faults_in(self.config_path):
            added = [{"content": token, "id": number} for token, number in self._vocabulary.added.items()]
            return {"model": {"vocab": self._vocabulary.ordinary()}, "added_tokens": added}

    def tokenizer_json(self) -> str:
        with faults_in(self.config_path):
            return json.dumps(describe_tokenizer(self._vocabulary))

    def chat_templates(self) -> dict[str, str]:
        with faults_in(self.config_path):
            return chat_templates(self._metadata)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        from tokenizers import Tokenizer
        from transformers import TokenizersBackend  # Slow to import.

        text, roles, templates = self.tokenizer_json(), self.tokenizer_config(), self.chat_templates()
        try:
            backend = Tokenizer.from_str(text)
            tokenizer = TokenizersBackend(tokenizer_object=backend, **roles)  # type: ignore[no-untyped-call]
        except Exception as error:  # tokenizers raises nothing narrower
            raise SetupError(
                f"cannot load the tokenizer in {self.config_path}: {in_one_line(error)}"
            ) from None
        tokenizer.chat_template = templates if templates.keys() - {"default"} else templates.get("default")
        return tokenizer

    def weight_files(self) -> list[Path]:
        return self._parts

    def stored_spec(self, spec: ModelSpec) -> ModelSpec:
        with faults_in(self.config_path):
            return as_stored(spec, self._tensors)

    def tensors(self, spec: ModelSpec, progress: ReadProgress) -> dict[str, StoredTensor | EncodedTensor]:
        with faults_in(self.config_path):
            architecture = self._architecture()
            # Some models have extra layers for multi-token prediction. No answer depends on those layers.
            extra = self._metadata.get(f"{self._metadata['general.architecture']}.nextn_predict_layers")
            extra_layers = range(min(extra, len(self._tensors)) if type(extra) is int else 0)
            skipped = (*ROPE_TENSORS, *(f"blk.{len(spec.layers) + at}." for at in extra_layers))
            tensors = {name: each for name, each in self._tensors.items() if not name.startswith(skipped)}
            progress.advance()
            return find_parameters(tensors, spec, architecture)

    @cached_property
    def _headers(self) -> list[GgufHeader]:
        headers: list[GgufHeader] = []
        for number, path in enumerate(self._parts):
            headers.append(read_header(path))
            claimed = [headers[-1].metadata.get(*each) for each in (("split.no", 0), ("split.count", 1))]
            if not all(type(each) is int for each in claimed):
                raise SetupError(f"{path}: split.no and split.count must be whole numbers")
            # llama-gguf-split leaves a count of 0 in a file that it has merged.
            if (claimed[0], claimed[1] or 1) != (number, len(self._parts)):
                raise SetupError(
                    f"{path} is part {claimed[0] + 1} of {claimed[1]}, which is not what its name says;"
                    " parts are named like NAME-00001-of-00003.gguf"
                )
        return headers

    @property
    def _metadata(self) -> Json:
        return self._headers[0].metadata

    @cached_property
    def _tensors(self) -> dict[str, GgufTensor]:
        tensors: dict[str, GgufTensor] = {}
        for header in self._headers:
            if twice := tensors.keys() & header.tensors.keys():
                raise ValueError(f"the tensor {min(twice)} is in two of its parts")
            tensors |= header.tensors
        return tensors

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self._metadata)

    def _architecture(self) -> GgufArchitecture:
        kind, name = (self._metadata.get(f"general.{key}") for key in ("type", "architecture"))
        if isinstance(kind, str) and kind != "model":
            raise ValueError(f"it holds no model: its general.type is {kind[:100]!r}")
        if not isinstance(name, str):
            raise ValueError("general.architecture is missing, or is not a string")
        if name not in GGUF_ARCHITECTURES:
            supported = ", ".join(GGUF_ARCHITECTURES)
            raise ValueError(f"the architecture {name[:100]!r} is not supported; these are: {supported}")
        return GGUF_ARCHITECTURES[name]

    def _rope_slowdowns(self, name: str) -> list[float]:
        tensor = self._tensors[name]
        if tensor.type != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_ROPE_PAIRS:
            raise ValueError(f"the tensor {name} must be a short row of F32")
        return list(tensor.stored.read(lambda _: None).tolist())
