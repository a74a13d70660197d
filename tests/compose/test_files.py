"""The Compose files, held against the services' settings. These tests need no Docker."""

from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from shoal.cli.commands.services import SERVICES
from shoal.cli.input.settings_flags import variable_name

ROOT = Path(__file__).parent.parent.parent
COMPOSED = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
OURS = {name: each for name, each in COMPOSED.items() if "build" in each}


@pytest.mark.parametrize("name", OURS)
def test_every_variable_is_a_setting_of_the_service(name):
    known = {variable_name(each.name) for each in fields(SERVICES[OURS[name]["command"][0]])}
    assert {each for each in OURS[name]["environment"] if each.startswith("SHOAL_")} <= known


@pytest.mark.parametrize("name", ["embedder", "next-worker"])
def test_a_further_pool_starts_only_on_request_and_is_scraped_like_the_first(name):
    service, first = OURS[name], OURS["worker"]
    assert service["profiles"]
    assert service["networks"] == {"default": {"aliases": ["worker"]}}
    for variable in ("SHOAL_SCHEDULER", "SHOAL_WORKER_LISTEN", "SHOAL_METRICS_LISTEN", "SHOAL_CLUSTER_KEY"):
        assert service["environment"][variable] == first["environment"][variable]


def test_the_embedder_takes_none_of_the_chat_models_variables():
    environment = OURS["embedder"]["environment"]
    assert (environment["SHOAL_POOL"], "SHOAL_EMBEDDER" in environment["SHOAL_MODEL"]) == ("embed", True)
    assert not environment.keys() & {"SHOAL_QUANTIZE", "SHOAL_CONTEXT_LENGTH", "SHOAL_KV_CACHE_TOKENS"}


def test_only_the_first_models_workers_get_its_draft():
    draft = {"SHOAL_DRAFT_MODEL", "SHOAL_DRAFT_QUANTIZE"}
    assert [name for name, each in OURS.items() if draft & each["environment"].keys()] == ["worker"]
    assert OURS["worker"]["environment"] == OURS["next-worker"]["environment"] | dict.fromkeys(draft)
