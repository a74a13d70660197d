"""Which GGUF file a source means: on a hub on loopback, in its cache, and in a folder."""

import pytest
from huggingface_hub import hf_hub_download

from shoal.checkpoint.gguf.names import choose_model
from shoal.checkpoint.hub import fetch, is_pinned, pinned
from shoal.common.errors import SetupError

NAME = "some/model-GGUF"
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = ["m-Q6_K.gguf", "m-Q6_K_L.gguf", "m.f16.gguf", "m.bf16.gguf", "mmproj-m-f16.gguf", *PARTS]
FILES += ["a-Q4_0.gguf", "b-Q4_0.gguf"]
CHOICES = "Q8_0, a-Q4_0, b-Q4_0, Q6_K, Q6_K_L, bf16, f16"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files" / "Q8_0").mkdir(parents=True)
    for name in FILES:
        (tmp_path / "files" / name).write_text(name)
    return tmp_path / "files"


def test_a_tag_fetches_only_its_own_files_and_then_needs_no_hub(hub, files):
    commit = hub.publish(NAME, files)
    expected = {"q6_k": "m-Q6_K.gguf", "F16": "m.f16.gguf", "Q8_0": PARTS[0], "b-Q4_0.gguf": "b-Q4_0.gguf"}
    paths = {tag: fetch(f"{NAME}:{tag}", weights=True) for tag in expected}
    assert {tag: path.read_text() for tag, path in paths.items()} == expected
    assert {each.read_text() for each in hub.cache.rglob("*.gguf")} == {*expected.values(), PARTS[1]}
    hub.requests.clear()
    for tag, path in paths.items():
        assert is_pinned(source := pinned(f"{NAME}:{tag}", path))
        assert source == f"{NAME}:{tag}@{commit}"
        assert fetch(f"{NAME}:{tag}", weights=False) == fetch(source, weights=True, newest=True) == path
        assert fetch(str(path), weights=True) == path
    assert hub.requests == []
    hub.failure = 503
    with pytest.raises(SetupError, match=r"503.*the cache has: .*m-Q6_K"):
        fetch(f"{NAME}:BF16", weights=True)


def test_a_branch_stays_at_the_cached_commit_except_for_an_update(hub, files):
    hub.publish(NAME, files)
    fetch(f"{NAME}:F16", weights=True)
    (files / "m-Q6_K.gguf").write_text("newer")
    hub.publish(NAME, files)
    hub.publish(NAME, files, "v2")
    assert fetch(f"{NAME}:Q6_K", weights=True, newest=True).read_text() == "newer"
    assert fetch(f"{NAME}:Q6_K@v2", weights=True).read_text() == "newer"
    assert fetch(f"{NAME}:Q6_K", weights=True).read_text() == "m-Q6_K.gguf"


def test_a_file_that_another_program_cached_is_found_and_its_missing_part_fetched(hub, files):
    hub.publish(NAME, files)
    for name in ("m.f16.gguf", PARTS[0]):
        hf_hub_download(NAME, name)
    hub.requests.clear()
    assert (fetch(f"{NAME}:F16", weights=True).name, hub.requests) == ("m.f16.gguf", [])
    assert (fetch(f"{NAME}:Q8_0", weights=True).parents[1] / PARTS[1]).exists()


@pytest.mark.parametrize("place", ["hub", "folder"])
def test_a_missing_unknown_or_ambiguous_tag_lists_what_there_is(hub, files, place):
    hub.publish(NAME, files)
    owner = NAME if place == "hub" else str(files)
    for suffix, listed in {"": CHOICES, ":": CHOICES, ":Q6": CHOICES, ":q4_0": "a-Q4_0, b-Q4_0"}.items():
        with pytest.raises(SetupError, match=f": {listed}$"):
            fetch(owner + suffix, weights=False)
    assert fetch(f"{owner}:q8_0", weights=True).read_text() == PARTS[0]


def test_a_file_must_exist_and_has_no_revision(files):
    with pytest.raises(SetupError, match="is not a file"):
        fetch(str(files / "absent.gguf"), weights=True)
    with pytest.raises(SetupError, match="is a GGUF file, and only a model on the hub has a revision"):
        fetch(f"{files / FILES[0]}@main", weights=True)


@pytest.mark.parametrize("tag", ["Q4_K_M", "UD-Q4_K_M"])
def test_a_plain_tag_does_not_mean_its_dynamic_variant(tag):
    assert choose_model("repo", ["M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf"], tag) == f"M-{tag}.gguf"
