"""The shapes that are measured. A model's folder has only a config and a made-up tokenizer."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 40_960, "eos_token_id": 0, "rope_theta": 500_000.0}
_TOY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 512,
}


@dataclass(frozen=True)
class Model:
    name: str
    config: dict = field(compare=False)
    spare_tokens: int  # of KV cache, which transformers can hold beside the weights on a card of 80 GB

    def shrunk(self) -> "Model":
        sizes = {name: size for name, size in _TOY.items() if name in self.config}
        return replace(self, name=f"a toy in place of {self.name}", config=self.config | sizes)

    def write(self, folder: Path) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        (folder / "config.json").write_text(json.dumps(_COMMON | self.config))
        words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        words += [f"Ġ{number:x}" for number in range(self.config["vocab_size"] - len(words))]
        tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        tokenizer.add_special_tokens(words[:1])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": words[0]}))


LLAMA = Model(
    "Llama-3.1-8B",
    {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
    },
    spare_tokens=1 << 17,
)
ENCODER = Model(
    "bge-large",
    {
        "model_type": "bert",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "max_position_embeddings": 512,
        "vocab_size": 30_522,
    },
    spare_tokens=1 << 15,
)
MIXTURE = Model(
    "Qwen3-30B-A3B",
    {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151_936,
        "tie_word_embeddings": False,
    },
    spare_tokens=1 << 15,
)
