"""Models from a hub on loopback: which commit a source means, and when the cache may stand in for the hub."""

import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from scripts.train_tiny_diffusion import FOLDER as TINY_DIFFUSION
from shoal.checkpoint.hub import fetch, fetch_adapter, pinned
from shoal.checkpoint.model_card import read_card
from shoal.checkpoint.tokenizer.loading import load_tokenizer
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from tests.adapters import make_adapter
from tests.embedders import make_embedder, write_json
from tests.mock_hub import HANG_UP

NAME = "some/model"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def files(tmp_path):
    folder = shutil.copytree(TINY_DIFFUSION, tmp_path / "files")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7], "temperature": 0.3}))
    (folder / "chat_template.jinja").write_text("plain")
    (folder / TOOL_USE).parent.mkdir()
    (folder / TOOL_USE).write_text("with tools")
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prompt_with_tools(folder):
    return load_tokenizer(folder).apply_chat_template([{"role": "user"}], tools=[{}], tokenize=False)


def test_a_hub_name_gives_the_folders_model_and_prompts_without_further_copies(hub, files):
    wanted = contents(files)
    (files / "onnx").mkdir()
    for copy in ("onnx/config.json", "onnx/model.safetensors", "consolidated.safetensors", "model.bin"):
        (files / copy).write_text("unwanted")
    hub.publish(NAME, files)
    assert set(contents(fetch(NAME, weights=False))) == set(wanted) - {"model.safetensors"}
    assert contents(folder := fetch(NAME, weights=True)) == wanted
    assert prompt_with_tools(folder) == prompt_with_tools(files) == "with tools"


def test_a_revision_is_a_commit_a_tag_or_a_branch_and_once_cached_needs_no_hub(hub, files):
    commits = {ref: hub.publish(NAME, files, ref) for ref in ("v1", "refs/pr/4", "old", "main")}
    untagged = commits.pop("old")
    commits[untagged] = untagged
    sources = {ModelSettings(model=NAME, revision=ref).source: commit for ref, commit in commits.items()}
    assert {source: fetch(source, weights=True).name for source in sources} == sources
    hub.requests.clear()
    for source, commit in (sources | {NAME: commits["main"]}).items():
        folder = fetch(source, weights=True)
        assert pinned(source, folder) == f"{NAME}@{commit}"
        assert fetch(pinned(source, folder), weights=True, newest=True) == folder
    assert hub.requests == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"{NAME}@v9", "has no commit, tag or branch 'v9'"),
        (f"{NAME}@{'0' * 40}", "has no commit, tag or branch '0000"),
        (f"{NAME}@", "'' is not one commit, tag or branch"),
        (f"{NAME}@v1@v2", "'v1@v2' is not one commit"),
        (f"{NAME}@../../file", "is not one commit"),
        ("other/model@v1", "neither a folder nor a model on the hub"),
        ("@v1", "is not a folder or a model hub name"),
    ],
)
def test_a_source_that_names_nothing_is_refused(hub, files, source, cause):
    hub.publish(NAME, files)
    with pytest.raises(SetupError, match=cause):
        fetch(source, weights=True)


@pytest.mark.parametrize("name", ["model", "run@7"])
def test_a_folder_has_no_revisions_though_its_name_may_hold_an_at_sign(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / name).mkdir()
    assert (fetch(name, weights=True, newest=True), pinned(name, folder)) == (folder, name)
    with pytest.raises(SetupError, match=f"'{name}' is a folder, and only a model on the hub has a revision"):
        fetch(ModelSettings(model=name, revision="v1").source, weights=True)
    assert hub.requests == []


def test_fetching_the_newest_commit_does_not_change_what_a_restart_loads(hub, files):
    first = hub.publish(NAME, files)
    assert fetch(NAME, weights=True).name == first
    second = hub.publish(NAME, files)
    assert fetch(NAME, weights=True, newest=True).name == second
    assert fetch(NAME, weights=True).name == first


@pytest.mark.parametrize(
    ("failure", "failing"),
    [*((failure, "info") for failure in (401, 403, 404, 503, HANG_UP)), (404, "tree"), (403, "file")],
)
def test_an_update_that_the_hub_fails_is_an_error_and_a_start_is_not(hub, files, failure, failing):
    hub.publish(NAME, files)
    cached = fetch(NAME, weights=True)
    hub.publish(NAME, files)
    hub.failure, hub.failing = failure, {failing}
    cause = {401: "HF_TOKEN", HANG_UP: "disconnected"}.get(failure, f"it answered {failure}")
    with pytest.raises(SetupError, match=cause):
        fetch(NAME, weights=True, newest=True)
    assert fetch(NAME, weights=True) == cached


def test_an_update_without_a_connection_is_an_error(hub, files):
    hub.publish(NAME, files)
    fetch(NAME, weights=True)
    hub.close()
    with pytest.raises(SetupError, match="Connection refused"):
        fetch(NAME, weights=True, newest=True)


@pytest.mark.slow
def test_a_cache_that_auto_tokenizer_filled_is_completed_from_its_own_commit(hub, files):
    commit = hub.publish(NAME, files)
    script = f"import transformers; transformers.AutoTokenizer.from_pretrained({NAME!r})"
    subprocess.run([sys.executable, "-c", script], env=hub.env, check=True)
    hub.publish(NAME, files)
    hub.failure = 503
    with pytest.raises(SetupError, match=r"answered 503.* lacks generation_config\.json"):
        fetch(NAME, weights=False)
    hub.failure = None
    folder = fetch(NAME, weights=False)
    assert (folder.name, read_card(folder)) == (commit, read_card(files))


def fill_as_release_0_1_0(files):
    patterns = ["*.json", "*.jinja", "merges.txt", "*.safetensors"]
    snapshot_download(NAME, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"])


def fill_file_by_file(files):
    for name in set(contents(files)) - {TOOL_USE}:
        hf_hub_download(NAME, name)


@pytest.mark.parametrize("fill", [fill_as_release_0_1_0, fill_file_by_file])
def test_a_cache_that_lacks_only_further_templates_starts_offline_and_gets_them_later(
    hub, files, fill, caplog
):
    commit = hub.publish(NAME, files)
    fill(files)
    hub.publish(NAME, files)
    hub.failure = HANG_UP
    assert fetch(NAME, weights=True).name == commit
    assert "may lack a chat template" in caplog.text
    hub.failure = None
    folder = fetch(NAME, weights=True)
    assert (folder.name, contents(folder)) == (commit, contents(files))


def test_a_cache_that_lacks_its_main_template_does_not_start_offline(hub, files):
    hub.publish(NAME, files)
    (fetch(NAME, weights=True) / "chat_template.jinja").unlink()
    hub.close()
    with pytest.raises(SetupError, match=r"lacks chat_template\.jinja"):
        fetch(NAME, weights=True)


def test_a_model_without_a_generation_config_is_complete_without_one(hub, files):
    (files / "generation_config.json").unlink()
    hub.publish(NAME, files)
    folder = fetch(NAME, weights=True)
    hub.requests.clear()
    assert (fetch(NAME, weights=True), hub.requests) == (folder, [])


@pytest.mark.parametrize("tokenizer_file", ["tokenizer.json", "vocab.txt"])
def test_an_embedder_comes_with_its_modules_configs_and_without_its_exports(hub, tmp_path, tokenizer_file):
    files = make_embedder(tmp_path / "files", pooling="cls")
    (files / "tokenizer.json").rename(files / tokenizer_file)
    wanted = contents(files)
    for copy in {"onnx/config.json", "openvino/model.xml", "vocab.txt"} - {tokenizer_file}:
        write_json(files / copy, "unwanted")
    hub.publish(NAME, files)
    assert contents(fetch(NAME, weights=True)) == wanted


def test_a_cached_encoder_is_not_served_offline_while_it_may_lack_its_pooling(hub, tmp_path):
    hub.publish(NAME, make_embedder(tmp_path / "files", pooling="cls"))
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        hf_hub_download(NAME, file)
    hub.failure = 403
    with pytest.raises(SetupError, match=r"the cached copy lacks modules\.json"):
        fetch(NAME, weights=True)


def test_an_adapter_is_fetched_by_its_newest_commit_and_then_needs_no_hub(hub, tmp_path):
    folder = make_adapter(tmp_path / "adapter", TINY_DIFFUSION)
    hub.publish(NAME, folder)
    fetch_adapter(NAME, newest=True)
    wanted = contents(make_adapter(folder, TINY_DIFFUSION, seed=1))
    write_json(folder / "checkpoint-100/adapter_config.json", "unwanted")
    commit = hub.publish(NAME, folder)
    assert contents(fetched := fetch_adapter(NAME, newest=True)) == wanted
    hub.failure = 403
    assert pinned(NAME, fetched) == f"{NAME}@{commit}"
    assert fetch_adapter(pinned(NAME, fetched)) == fetched


def test_what_is_no_adapter_is_refused_before_any_download(hub, files, tmp_path):
    write_json(tmp_path / "pickled/adapter_config.json", {})
    (tmp_path / "pickled/adapter_model.bin").touch()
    for folder, reason in [
        (files, "has no adapter_config.json"),
        (tmp_path / "pickled", "only pickled weights"),
    ]:
        hub.publish(NAME, folder)
        for source in (NAME, str(folder)):
            with pytest.raises(SetupError, match=reason):
                fetch_adapter(source, newest=True)
    assert not [path for path in hub.requests if "/resolve/" in path]
