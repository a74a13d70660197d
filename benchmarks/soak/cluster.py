"""The soak's tiny models, and the cluster that serves them."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer

from benchmarks.soak.mix import CONTEXT, CUSTOMERS, MARKERS, SPECIAL_TOKENS, TOOLS, VOCABULARY, WORDS
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint, rewrite
from tests.embedders import make_embedder, make_reranker
from tests.gguf_files import write_gguf
from tests.harness import Cluster, free_address

ROOT = Path(__file__).parents[2]
TEMPLATE = ROOT / "tests" / "scripted_template.jinja"
ADAPTER_SLOTS = 4
# Small enough that every cache is full before the warm-up ends, and that some sequences are preempted.
KV_CACHE_TOKENS = 1024


def start_cluster(folder: Path) -> Cluster:
    """Returns at once. Each pool's workers are named after it, as chat-1 and chat-2."""
    chat = write_generator(folder / "chat", "llama")
    generator = {"kv_cache_tokens": KV_CACHE_TOKENS}
    adaptable = generator | {"adapter_slots": ADAPTER_SLOTS}
    # No draft pays for so small a model, so an ordinary worker would put it aside.
    drafting = {"draft_model": write_draft(folder / "draft", chat), "module": "tests.eager_draft"}
    write_gguf(experts := write_generator(folder / "experts", "qwen3_moe"), folder / "Q8_0.gguf", "Q8_0")
    pools = {
        # Only one of the two has a draft, so repeated requests also show that a draft changes no answer.
        "chat": (chat, [adaptable | drafting, adaptable]),
        "gguf": (write_gguf(experts, folder / "Q4_0.gguf", "Q4_0"), [generator]),
        "hybrid": (write_generator(folder / "hybrid", "qwen3_5_text"), [generator | {"quantize": "int8"}]),
        "diffusion": (ROOT / "examples" / "tiny-diffusion", [generator]),
        "embed": (make_embedder(folder / "embed"), [{}]),
        "rerank": (make_reranker(folder / "rerank"), [{}]),
    }
    cluster = Cluster(
        folder,
        [model for model, _ in pools.values()],
        workers=0,
        scheduler={"metrics_listen": free_address()},
        tokenizer={"metrics_listen": free_address(), "served_model_name": list(pools)},
    )
    for name, (model, workers) in pools.items():
        for number, settings in enumerate(workers, 1):
            cluster.add_worker(
                model=model, worker_id=f"{name}-{number}", metrics_listen=free_address(), **settings
            )
    return cluster


def load_customers(cluster: Cluster) -> None:
    for seed, name in enumerate(CUSTOMERS):
        source = make_adapter(cluster.folder / name, cluster.model, seed, rank=1 + seed % 8)
        result = cluster.admin.load_adapter(source, name, model="chat")
        assert result.success, result.message


def write_generator(folder: Path, family: str) -> Path:
    """A model whose chat template has tools and reasoning. A small vocabulary keeps sampling cheap."""
    end_of_turn = SPECIAL_TOKENS.index("<|im_end|>")
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "intermediate_size": 128}
    sizes["moe_intermediate_size"] = 64  # Only rows of whole blocks are quantized.
    make_checkpoint(folder, family, eos_token_id=end_of_turn, **sizes)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [" ".join(WORDS * 9), json.dumps(TOOLS * 9), TEMPLATE.read_text()],
        vocab_size=VOCABULARY - len(MARKERS),
        special_tokens=SPECIAL_TOKENS,
        show_progress=False,
    )
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL_TOKENS[end_of_turn]}
    config["chat_template"] = TEMPLATE.read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_draft(folder: Path, target: Path) -> Path:
    """The target's first layer alone. The target's second layer is weakened, so that the two often agree."""
    tensors = load_file(target / "model.safetensors")
    second_layer = [name for name in tensors if name.startswith("model.layers.1.")]
    outputs = [name for name in second_layer if name.endswith(("o_proj.weight", "down_proj.weight"))]
    rewrite(target / "model.safetensors", {name: tensors[name] * 0.1 for name in outputs})
    shutil.copytree(target, folder)
    rewrite(folder / "model.safetensors", dict.fromkeys(second_layer))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return folder
