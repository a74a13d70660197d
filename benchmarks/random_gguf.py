"""Writes a GGUF file of random weights at the shape of Qwen3.5-0.8B, which Shoal and llama.cpp both run.

    python -m benchmarks.random_gguf qwen35-0.8b.f16.gguf
    llama-quantize qwen35-0.8b.f16.gguf qwen35-0.8b.q4_0.gguf Q4_0

Speed depends on the shapes and types of the weights, and not on their values. The tokenizer and the chat
template are SmolLM2's, with made-up words that fill the vocabulary up to Qwen's size.
"""

import argparse
import itertools
import json
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers.decoders import ByteLevel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, HIDDEN, MLP, LAYERS, ATTENTION_EVERY = 248_320, 1024, 3584, 24, 4
HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 256
KEY_HEADS, VALUE_HEADS, STATE_HEAD_SIZE, CONVOLUTION = 16, 16, 128, 4


def describe_model(writer: gguf.GGUFWriter) -> None:
    writer.add_name("Random weights at the shape of Qwen3.5-0.8B")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(262_144)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(MLP)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_full_attention_interval(ATTENTION_EVERY)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(CONVOLUTION)
    writer.add_ssm_state_size(STATE_HEAD_SIZE)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(VALUE_HEADS)
    writer.add_ssm_inner_size(VALUE_HEADS * STATE_HEAD_SIZE)


def describe_tokenizer(writer: gguf.GGUFWriter) -> list[str]:
    """Returns the tokens, in the order of their ids."""
    tokenizer, config = (
        json.loads(Path(hf_hub_download(TOKENIZER, name)).read_text())
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids = tokenizer["model"]["vocab"]
    special = {each["content"] for each in tokenizer["added_tokens"]}
    # Byte-level BPE spells a space as Ġ. No merge leads to these words, so only the model writes them.
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = sorted(ids, key=ids.get)
    tokens += itertools.islice((word for word in words if word not in ids), VOCABULARY - len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config["chat_template"])
    return tokens


def random_tensors(generator: np.random.Generator, tokens: list[str]) -> Iterator[tuple[str, NDArray[Any]]]:
    def matrix(outputs: int, inputs: int, dtype: type = np.float16) -> NDArray[Any]:
        """Its outputs have the variance of its inputs."""
        return (generator.standard_normal((outputs, inputs), np.float32) * inputs**-0.5).astype(dtype)

    def norm(size: int) -> NDArray[np.float32]:
        return np.ones(size, np.float32)

    def attention() -> dict[str, NDArray[Any]]:
        return {
            "attn_q.weight": matrix(2 * HEADS * HEAD_SIZE, HIDDEN),  # each head's query, then its gate
            "attn_k.weight": matrix(KV_HEADS * HEAD_SIZE, HIDDEN),
            "attn_v.weight": matrix(KV_HEADS * HEAD_SIZE, HIDDEN),
            "attn_q_norm.weight": norm(HEAD_SIZE),
            "attn_k_norm.weight": norm(HEAD_SIZE),
            "attn_output.weight": matrix(HIDDEN, HEADS * HEAD_SIZE),
        }

    def delta_net() -> dict[str, NDArray[Any]]:
        values, channels = VALUE_HEADS * STATE_HEAD_SIZE, (2 * KEY_HEADS + VALUE_HEADS) * STATE_HEAD_SIZE
        # The ranges with which such layers start their training: heads remember from one token to hundreds.
        rates = generator.uniform(1, 16, VALUE_HEADS)
        time_steps = np.exp(generator.uniform(np.log(0.001), np.log(0.1), VALUE_HEADS))
        return {
            "attn_qkv.weight": matrix(channels, HIDDEN),
            "attn_gate.weight": matrix(values, HIDDEN),
            "ssm_alpha.weight": matrix(VALUE_HEADS, HIDDEN),
            "ssm_beta.weight": matrix(VALUE_HEADS, HIDDEN),
            "ssm_conv1d.weight": matrix(channels, CONVOLUTION, np.float32),
            "ssm_a": -rates.astype(np.float32),
            "ssm_dt.bias": np.log(np.expm1(time_steps)).astype(np.float32),  # the inverse of softplus
            "ssm_norm.weight": norm(STATE_HEAD_SIZE),
            "ssm_out.weight": matrix(HIDDEN, values),
        }

    # llama.cpp fails a request whose answer has a part of a character. The embedding is the head too, so
    # a small row keeps the logit of such a token from being the largest.
    embedding, decoder = matrix(VOCABULARY, HIDDEN), ByteLevel()
    embedding[["\N{REPLACEMENT CHARACTER}" in decoder.decode([token]) for token in tokens]] /= 16
    yield "token_embd.weight", embedding
    yield "output_norm.weight", norm(HIDDEN)
    for layer in range(LAYERS):
        tensors = delta_net() if (layer + 1) % ATTENTION_EVERY else attention()
        tensors |= {
            "attn_norm.weight": norm(HIDDEN),
            "post_attention_norm.weight": norm(HIDDEN),
            "ffn_gate.weight": matrix(MLP, HIDDEN),
            "ffn_up.weight": matrix(MLP, HIDDEN),
            "ffn_down.weight": matrix(HIDDEN, MLP),
        }
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in tensors.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, help="the file to write, of 1.5 GB")
    writer = gguf.GGUFWriter(parser.parse_args().path, "qwen35")
    describe_model(writer)
    tokens = describe_tokenizer(writer)
    for name, tensor in random_tensors(np.random.default_rng(0), tokens):
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
