"""Tiny seeded embedders and rerankers with their tokenizers, and the published ones that the tests run."""

import json
import string
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import errors, hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shoal.checkpoint import hub
from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from shoal.models.declarations import list_parameters

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
_FILES = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json modules.json"
_FILES += (
    " sentence_bert_config.json config_sentence_transformers.json 1_Pooling/config.json model.safetensors"
)

_TEXT = "the of and to in is that what query passage fish swim sea cat dog sun rain city river"
_WORDS = _TEXT.split()
_CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
_SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "dtype": "float32"}
_CONFIGS = {
    "bert": {"max_position_embeddings": 128, "type_vocab_size": 2},
    "xlm-roberta": {"max_position_embeddings": 130, "type_vocab_size": 1, "pad_token_id": 1},
    "qwen3": {"max_position_embeddings": 512, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 0},
}
_ARCHITECTURES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "qwen3": "Qwen3"}
_MODE_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}


@cache
def fetch_embedder(name: str) -> Path:
    """The folder of MINILM, E5 or MS_MARCO. After this, `--model NAME` finds it in the cache."""
    try:
        return hub.fetch(name, weights=True)
    except SetupError:  # Some mirrors of the hub serve a model's files, but not the list of them.
        for file in _FILES.split():
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file)
        return hub.fetch(name, weights=True)


def make_embedder(
    folder: Path,
    family: str = "bert",
    seed: int = 0,
    pooling: str | None = None,
    normalises: bool = True,
    prompts: dict[str, str] | None = None,
    default_prompt_name: str | None = None,
    include_prompt: bool = True,
    max_seq_length: int | None = None,
    **config,
) -> Path:
    """A "bert", "xlm-roberta" or "qwen3" of 64 dimensions. `pooling` is cls, mean, max or lasttoken."""
    pooling = pooling or ("lasttoken" if family == "qwen3" else "mean")
    kinds = ["Transformer", "Pooling", "Normalize"][: 2 + normalises]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" * bool(at),
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    flags = {f"pooling_mode_{flag}": mode == pooling for mode, flag in _MODE_FLAGS.items()}
    write_json(folder / "modules.json", modules)
    write_json(
        folder / "1_Pooling/config.json",
        {
            "word_embedding_dimension": config.get("hidden_size", 64),
            **flags,
            "include_prompt": include_prompt,
        },
    )
    write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": max_seq_length, "do_lower_case": False}
    )
    write_json(
        folder / "config_sentence_transformers.json",
        {"prompts": prompts or {}, "default_prompt_name": default_prompt_name},
    )
    return _make_model(folder, family, "ForCausalLM" if family == "qwen3" else "Model", seed, config)


def make_reranker(folder: Path, family: str = "bert", seed: int = 0, **config) -> Path:
    """A "bert" or an "xlm-roberta". Its files name no activation, so a sigmoid follows its logit."""
    return _make_model(
        folder, family, "ForSequenceClassification", seed, {"id2label": {"0": "score"}, **config}
    )


def write_json(path: Path, content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _make_model(folder, family, head, seed, overrides):
    named = {"architectures": [_ARCHITECTURES[family] + head], "model_type": family}
    write_json(folder / "config.json", named | _SIZES | _CONFIGS[family] | overrides)
    tokenizer, options = {"bert": _wordpiece, "xlm-roberta": _unigram, "qwen3": _bytes}[family]()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", options)
    spec, random, tensors = read_spec(folder), np.random.default_rng(seed), {}
    for name, parameter in list_parameters(spec).items():
        spread = 1.5 / parameter.shape[-1] ** 0.5 if len(parameter.shape) == 2 else 0.2
        values = (parameter.neutral or 0) + spread * random.standard_normal(parameter.shape)
        if spec.pooling.head and not name.startswith("classifier"):
            name = f"{family.removeprefix('xlm-')}.{name}"
        tensors[name.removeprefix("model.")] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _wordpiece():
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    pieces = [*roles.values(), *_WORDS, *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(list(roles.values()))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, {"tokenizer_class": "BertTokenizer", "model_max_length": 128, **roles}


def _unigram():
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    roles |= {"mask_token": "<mask>"}
    pieces = [*roles.values(), *(f"▁{word}" for word in _WORDS), "▁", *_CHARACTERS, *string.ascii_uppercase]
    tokenizer = Tokenizer(models.Unigram([(piece, -1 - at / 100) for at, piece in enumerate(pieces)], 3))
    tokenizer.add_special_tokens(list(roles.values()))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer, {"tokenizer_class": "XLMRobertaTokenizer", "model_max_length": 128, **roles}


def _bytes():
    """Like Qwen3-Embedding's, it ends each text with the token whose row is pooled."""
    end = "<|endoftext|>"
    pieces = [end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens([end])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, 0)]
    )
    return tokenizer, {"tokenizer_class": "Qwen2Tokenizer", "eos_token": end, "pad_token": end}
