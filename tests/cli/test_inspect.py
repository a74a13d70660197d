"""`shoal inspect`, beside what a worker does with the same model and flags."""

import json
import os
import subprocess
import sys

import pytest
import torch

from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings, flag_name
from shoal.worker.parallel.placement import open_device
from shoal.worker.runner.model_runner import ModelRunner
from tests.checkpoints import make_checkpoint, rewrite, tiny_config
from tests.embedders import make_embedder
from tests.gguf_files import write_gguf
from tests.mock_hub import MockHub
from tests.worker.models.driving import open_runner

NAME = "some/model"
TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
LLAMA3_ROPE = {"rope_type": "llama3", "original_max_position_embeddings": 8192, "factor": 8.0}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def make_model(folder, family="llama", **config):
    """With a tokenizer of single bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(make_checkpoint(folder, family, **config) / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def as_flags(settings):
    return [f"{flag_name(name)}={value}" for name, value in settings.items()]


@pytest.fixture
def report(shoal):
    def run(*arguments):
        result = shoal("inspect", *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path / "home") as hub:
        hub.serve_this_process(monkeypatch)
        yield hub


def test_a_config_of_any_name_gives_sizes_and_says_what_is_unchecked(shoal, tmp_path):
    (config := tmp_path / "any name.txt").write_text(json.dumps(tiny_config("qwen3_5_text")))
    result = shoal("inspect", config, "--backend=reference")
    rows = {line[:17].strip(): line[17:] for line in result.stdout.splitlines()}
    assert (result.returncode, rows["Layers"]) == (0, "2 x Gated DeltaNet; 2 x full attention")
    assert rows["KV cache"] == f"{2 * 2 * 2 * 16 * 4} bytes for each token, in 2 layers"
    assert rows["Recurrent state"].startswith(f"{2 * (4 * 16 * 16 + 3 * 128) * 4 / 1000:.2f} kB")
    assert rows["Weights"].endswith("estimated from the config")
    assert all(each in rows["Not checked"] for each in ("weights", "tokenizer", "free memory"))
    assert "floats" not in rows["Not checked"]
    config.write_text(json.dumps(tiny_config("llama", dtype=None)))
    assert "the type of its floats" in shoal("inspect", config).stdout


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"kv_cache_dtype": "bfloat16", "max_running": 40}),
        ("gemma4_text", {"context_length": 100}),
        ("gpt_oss", {"context_length": 24}),  # The window covers all of it.
        pytest.param("deepseek_v3", {"quantize": "int4"}, marks=pytest.mark.slow),
    ],
)
def test_the_figures_are_those_of_a_loaded_worker(report, tmp_path, family, settings):
    folder, settings = make_model(tmp_path, family), settings | {"kv_cache_tokens": 1024}
    found = report(folder, "--backend=reference", *as_flags(settings))
    runner = open_runner(folder, "reference", **settings)
    assert (found["weight_bytes"], found["state_bytes"]) == (runner.weight_bytes, runner.state_bytes)
    assert [*found["weight_formats"]] == [runner.weight_format]
    assert [16 * each["bytes_per_token"] for each in found["cache_groups"]] == runner._device.page_bytes
    assert found["context_length"] == runner.context_length
    assert [*found["capacity"].values()] == [runner.cache_tokens, runner.state_count]


def test_windowed_layers_are_apart_and_those_that_share_a_cache_store_nothing(report, tmp_path):
    assert report(make_checkpoint(tmp_path, "gemma4_text") / "config.json")["cache_groups"] == [
        {"window": None, "layers": 1, "bytes_per_token": 2 * 2 * 32 * 4},
        {"window": 24, "layers": 1, "bytes_per_token": 2 * 2 * 16 * 4},
    ]


def test_the_sizes_of_a_split_model_are_those_of_one_rank(report, tmp_path):
    config = make_checkpoint(tmp_path, "lfm2") / "config.json"
    whole, rank = report(config), report(config, "--tensor-parallel=2")
    assert (rank["parameters"], 2 * rank["state_bytes"]) == (whole["parameters"], whole["state_bytes"])
    assert rank["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 2, rel=0.03)


def truncate(folder):
    os.truncate(folder / "model.safetensors", 50_000)


def keep_only_a_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def drop_a_tensor(folder):
    rewrite(folder / "model.safetensors", {"model.norm.weight": None})


def name_another_family(folder):
    (folder / "config.json").write_text('{"architectures": ["Other"]}')


@pytest.mark.parametrize(
    ("damage", "settings"),
    [
        *((each, {}) for each in (truncate, keep_only_a_pickle, drop_a_tensor, name_another_family)),
        (None, {"context_length": 513}),
        (None, {"tensor_parallel": 3}),
        (None, {"memory_share": 0.5}),
        (None, {"tensor_parallel": 2, "backend": "cpu"}),
        (None, {"block_size": 4}),
    ],
)
def test_a_refusal_is_the_workers_own_line(shoal, tmp_path, damage, settings):
    folder = make_model(tmp_path)
    if damage:
        damage(folder)
    with pytest.raises(SetupError) as refusal:
        ModelRunner(folder, WorkerSettings(**settings), open_device)
    result = shoal("inspect", folder, *as_flags(settings))
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"error: {refusal.value}\n")


def test_a_model_that_does_not_fit_is_described_and_then_refused(shoal, tmp_path):
    folder = make_model(tmp_path, head_dim=1024)
    result = shoal("inspect", folder, "--kv-cache-tokens=2000000000")
    assert (result.returncode, "KV cache " in result.stdout) == (1, True)
    assert result.stderr.startswith("error: the model does not fit: ")


def test_weights_without_a_tokenizer_would_not_run_but_a_config_alone_is_described(shoal, report, tmp_path):
    result = shoal("inspect", make_checkpoint(tmp_path))
    assert (result.returncode, "tokenizer.json" in result.stderr) == (1, True)
    (tmp_path / "model.safetensors").unlink()
    assert report(tmp_path)["chat"] is None
    assert "--tool-format needs a tokenizer" in shoal("inspect", tmp_path, "--tool-format=glm").stderr


def test_the_chat_flags_change_the_formats(report, tmp_path):
    folder, template = make_model(tmp_path / "model"), tmp_path / "template.jinja"
    template.write_text(TEMPLATE + "<think>")
    assert not report(folder)["chat"]["has_template"]
    chat = report(folder, "--chat-template", template, "--tool-format=qwen-xml")["chat"]
    assert chat == {"has_template": True, "tool_format": "qwen-xml", "reasoning_format": "think"}


def test_no_value_is_read_even_of_a_tied_models_stored_head(report, tmp_path, monkeypatch):
    folder = make_model(tmp_path, tie_word_embeddings=True)
    rewrite(folder / "model.safetensors", {"lm_head.weight": torch.zeros(320, 64)})
    monkeypatch.delattr(StoredTensor, "_fill")
    found = report(folder)
    assert (found["weights_estimated"], "stored head" in found["unchecked"][-1]) == (False, True)


@pytest.mark.slow
def test_it_imports_no_torch_and_compiles_nothing(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "shoal.cli",
        "inspect",
        make_model(tmp_path / "model"),
    ]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    result = subprocess.run([*command, "--backend=cpu"], capture_output=True, text=True, check=True, env=env)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert ("transformers" in imported, "torch._C" in imported) == (True, False)
    assert not [path for path in (tmp_path / "kernels").rglob("*") if path.is_file()]


def test_only_the_small_files_of_a_hub_model_are_fetched(shoal, report, hub, tmp_path):
    folder = make_model(tmp_path / "files", sharded=True)
    hub.publish(NAME, folder)
    found, local = report(NAME), report(folder)
    assert (found["weights_estimated"], found["weight_bytes"]) == (True, local["weight_bytes"])
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    assert shoal("fetch", "--model", NAME).returncode == 0
    assert not report(NAME)["weights_estimated"]


def test_a_hub_model_without_safetensors_is_refused(shoal, hub, tmp_path):
    keep_only_a_pickle(folder := make_model(tmp_path / "files"))
    hub.publish(NAME, folder)
    result = shoal("inspect", NAME)
    assert (result.returncode, "there is no .safetensors file" in result.stderr) == (1, True)


def test_only_the_headers_of_a_gguf_model_on_the_hub_are_fetched(shoal, report, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.checkpoint.gguf.header._READ_AHEAD", 1000)
    folder = make_model(tmp_path / "model", rope_scaling=LLAMA3_ROPE)  # GGUF keeps this scaling in a tensor.
    (files := tmp_path / "files").mkdir()
    write_gguf(folder, files / "m-Q8_0.gguf", "Q8_0", tensors_per_part=12)
    hub.publish(NAME, files)
    flag = "--kv-cache-tokens=64"
    assert report(f"{NAME}:Q8_0", flag) == report(f"{files}:Q8_0", flag)
    assert hub.sent_bytes < sum(path.stat().st_size for path in files.iterdir()) / 8
    assert not list(hub.cache.rglob("*.gguf"))

    os.truncate(last := max(files.iterdir()), last.stat().st_size - 100)
    hub.publish(NAME, files)
    assert shoal("inspect", f"{NAME}:Q8_0").stderr.startswith(f"error: {NAME}/{last.name}: it is truncated")
    assert shoal("inspect", f"{NAME}:Q4_0").stderr.endswith("it has: Q8_0\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for no other system")
def test_a_narrower_type_halves_the_sizes(report, tmp_path):
    flags = make_checkpoint(tmp_path) / "config.json", "--backend=triton", "--device=cpu", "--no-graphs"
    wide, narrow = (report(*flags, "--dtype", each) for each in ("float32", "float16"))
    assert narrow["backend"].endswith("float16, no graphs)")
    assert wide["weight_bytes"] == 2 * narrow["weight_bytes"]
    assert wide["cache_groups"][0]["bytes_per_token"] == 2 * narrow["cache_groups"][0]["bytes_per_token"]


def test_an_embedder_is_described_with_its_pooling_and_its_workers_cache(shoal, report, tmp_path):
    folder = make_embedder(tmp_path / "embedder", pooling="cls", prompts={"query": "q: "}, max_seq_length=99)
    lines = {" ".join(line.split()) for line in shoal("inspect", folder).stdout.splitlines()}
    assert {"Gives embeddings of 64 dimensions, normalised", "Pooling first", "Prompts query"} <= lines
    found, runner = report(folder), open_runner(folder, kv_cache_tokens=None)
    assert (found["context_length"], found["capacity"]["kv_cache_tokens"]) == (99, runner.cache_tokens)
