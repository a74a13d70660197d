"""Trains examples/tiny-diffusion: an SDAR-format model that copies, reverses and sorts lists of digits.

    python scripts/train_tiny_diffusion.py [FOLDER]

The recipe is BD3-LM's (arXiv 2503.09573). It is seeded, and takes a few minutes on one thread.
"""

import json
import random
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "examples" / "tiny-diffusion"
TASKS: dict[str, Callable[[str], str]] = {
    "copy": lambda digits: digits,
    "reverse": lambda digits: digits[::-1],
    "sort": lambda digits: "".join(sorted(digits)),
}
EOS, MASK = "<|endoftext|>", "<|MASK|>"
BLOCK, LENGTH, BATCH, STEPS = 8, 32, 32, 6000
SIZES: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}


def draw_case(generator: random.Random, unseen: bool) -> tuple[str, str]:
    """A question and its answer. A tenth of all lists, in every order, is kept out of training."""
    while True:
        digits = "".join(generator.choices("0123456789", k=generator.randint(4, 12)))
        if (zlib.crc32(TASKS["sort"](digits).encode()) % 10 == 0) == unseen:
            task = generator.choice(list(TASKS))
            return f"{task} {digits}", TASKS[task](digits)


def write_tokenizer(folder: Path) -> Any:
    """A token for each byte and for each task. The chat template ends a question with "="."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(TASKS))
    tokenizer.add_special_tokens([EOS, MASK])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{{ messages[-1].content }}{% if add_generation_prompt %}={% endif %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "mask_token": MASK}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    return tokenizer


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def train(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    generator = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(folder)
    eos, mask = tokenizer.token_to_id(EOS), tokenizer.token_to_id(MASK)
    sizes = SIZES | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": eos}
    build: Any = AutoModelForCausalLM.from_config
    model = build(AutoConfig.for_model("qwen3", **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, STEPS, pct_start=0.03, cycle_momentum=False
    )

    # A row is a clean copy, less its last block, and then a noisy one at the same positions.
    # Every token sees the earlier clean blocks, and its own block in its own copy.
    at = torch.arange(LENGTH)
    positions = torch.cat([at[:-BLOCK], at])
    block, clean = positions // BLOCK, torch.arange(len(positions)) < LENGTH - BLOCK
    sees = (clean & (block < block[:, None])) | ((clean == clean[:, None]) & (block == block[:, None]))

    for step in range(1, STEPS + 1):
        tokens, answered = torch.full((BATCH, LENGTH), eos), torch.zeros(BATCH, LENGTH, dtype=torch.bool)
        for row in range(BATCH):
            question, answer = draw_case(generator, unseen=False)
            ids = tokenizer.encode(f"{question}={answer}").ids
            tokens[row, : len(ids)] = torch.tensor(ids)
            answered[row, len(ids) - len(answer) : (len(ids) // BLOCK + 1) * BLOCK] = True
        # Rates stay clear of 0, where the weight 1 / rate is mostly noise. A block's first pass has rate 1.
        rate = torch.empty(BATCH, 1).uniform_(0.2, 1.3).clamp(max=1)
        hidden = answered & (torch.rand(BATCH, LENGTH) < rate)
        states = model.model(
            torch.cat([tokens[:, :-BLOCK], tokens.masked_fill(hidden, mask)], dim=1),
            attention_mask=sees[None, None],
            position_ids=positions[None],
            use_cache=False,
        ).last_hidden_state
        logits = model.lm_head(states[:, -LENGTH:][hidden])
        losses = torch.nn.functional.cross_entropy(logits, tokens[hidden], reduction="none")
        loss: Any = (losses / rate.expand_as(hidden)[hidden]).sum() / answered.sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    family = {"architectures": ["SDARForCausalLM"], "model_type": "sdar", "dtype": "float32"}
    write_json(folder / "config.json", family | sizes | {"block_size": BLOCK, "mask_token_id": mask})
    write_json(folder / "generation_config.json", {"eos_token_id": eos, "do_sample": False})


if __name__ == "__main__":
    train(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
