"""LoRA adapters in PEFT's format: seeded random ones, and ones that peft trains."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from shoal.checkpoint.model_config import read_spec
from shoal.models.adaptable import AdaptableLayers


def make_adapter(
    folder: Path,
    base: Path,
    seed: int = 0,
    rank: int = 4,
    targets: Sequence[str] | None = None,
    strength: float = 0.5,
    dtype=np.float32,
    **config,
) -> Path:
    """Writes over any adapter in the folder, in milliseconds and without torch.

    `targets` are the ends of layers' names, such as "q_proj", or "experts.down_proj" for a stack of experts.
    By default they are all that can be adapted but the head. `strength` is an update's size, for an input of
    size 1. `config` goes into adapter_config.json.
    """
    spec, random, tensors = read_spec(base), np.random.default_rng(seed), {}
    layers, modules, parameters = AdaptableLayers(spec), [], []

    def is_target(name):
        return name.endswith(tuple(targets)) if targets else name != layers.head

    def add(module, outputs, inputs, experts=1):
        down = random.standard_normal((experts * rank, inputs), np.float32) / inputs**0.5
        up = random.standard_normal((outputs, experts * rank), np.float32) * (strength / 2 / rank**0.5)
        tensors[f"base_model.model.{module}.lora_A.weight"] = down.astype(dtype)
        tensors[f"base_model.model.{module}.lora_B.weight"] = up.astype(dtype)

    def in_memory(name):
        if spec.family == "gpt2" and name != layers.head:  # Its published files lack its modules' prefix.
            return f"transformer.{name}"
        return name.replace("block_sparse_moe", "mlp")

    for name in filter(is_target, layers.shapes):
        add(in_memory(name), *layers.shape(name))
        if name.endswith((".gate", ".router")):  # A router is no nn.Linear.
            parameters.append(f"{in_memory(name)}.weight")
        else:
            modules.append(in_memory(name))
    for name in filter(is_target, layers.expert_stacks):
        stack, module = layers.expert_stacks[name], name.rpartition(".")[0]
        is_inner = name.endswith("gate_up_proj") and is_target(f"{module}.down_proj")
        add(in_memory(module) + ".base_layer" * is_inner, stack.outputs, stack.inputs, stack.count)
        parameters.append(in_memory(name))
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    fields |= {"target_modules": modules, "target_parameters": parameters or None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(fields | config))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def train_adapter(
    folder: Path, base: Path, seed: int = 0, steps: int = 3, tokens: Sequence[int] | None = None, **config
) -> Path:
    """Has peft train on `tokens`, or on random ones. `config` has the arguments of its LoraConfig."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    fields = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config}
    model = get_peft_model(_load_base(base), LoraConfig(**fields))
    batch = torch.randint(read_spec(base).vocab_size, (1, 24)) if tokens is None else torch.tensor([tokens])
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
    for _ in range(steps):
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return folder


class PeftOracle:
    """What peft answers with an adapter, in float32."""

    def __init__(self, base: Path, adapter: Path) -> None:
        from peft import PeftModel

        self._model = PeftModel.from_pretrained(_load_base(base), adapter).eval().requires_grad_(False)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        import torch

        return self._model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        """It goes on past the end-of-sequence token."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def _load_base(base: Path):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # More would spin against every other busy process.
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
