"""Codex, set up as in docs/clients.md. Its tools really run, in its own sandbox."""

import json

import pytest

from tests.clients.installed import NODE_MODULES, run_agent
from tests.clients.served import API_KEY, MODEL
from tests.scripted_model import CONTEXT, tool_call

pytestmark = pytest.mark.clients

CONFIG = """
model = "{model}"
model_provider = "shoal"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.shoal]
name = "Shoal"
base_url = "{url}/v1"
env_key = "SHOAL_API_KEY"
"""

# Codex offers apply_patch only to a model whose entry in a catalog asks for it.
CATALOG_ENTRY = {
    "slug": MODEL,
    "display_name": "Shoal",
    "base_instructions": "You are a coding agent.",
    "apply_patch_tool_type": "freeform",
    "shell_type": "unified_exec",
    "input_modalities": ["text"],
    "truncation_policy": {"mode": "tokens", "limit": 10_000},
    "supported_reasoning_levels": [],
    "experimental_supported_tools": [],
    "support_verbosity": False,
    "supported_in_api": True,
    "visibility": "list",
    "priority": 1,
}


@pytest.fixture
def config(served, home):
    (home / ".codex").mkdir()
    path = home / ".codex/config.toml"
    path.write_text(CONFIG.format(model=MODEL, context=CONTEXT, url=served.url))
    return path


@pytest.fixture
def codex(config, project, home):
    """Runs one turn, and returns its events."""
    options = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    command = [NODE_MODULES / ".bin/codex", "exec", *options]
    return lambda *arguments: run_agent([*command, *arguments], project, home, {"SHOAL_API_KEY": API_KEY})


def answer_in(events):
    assert events[-1]["type"] == "turn.completed", events
    return events[-2]["item"]["text"]


def test_a_command_runs_and_later_requests_hit_the_cache(served, codex, project):
    (project / "tide.txt").write_text("High water is at noon.")
    served.script.answer(when="When is the tide?", text=tool_call("exec_command", cmd="cat tide.txt"))
    served.script.answer(when="High water is at noon.", text="At noon.")
    served.script.answer(when="Are you sure?", text="Quite sure.")

    assert answer_in(codex("When is the tide?")) == "At noon."
    assert answer_in(codex("resume", "--last", "Are you sure?")) == "Quite sure."
    served.check_prefix_cache(requests=3, user_turns=[2])


def test_the_custom_tool_applies_a_patch(served, codex, config, project, home):
    (home / "models.json").write_text(json.dumps({"models": [CATALOG_ENTRY]}))
    config.write_text(f'model_catalog_json = "{home}/models.json"\n{config.read_text()}')
    patch = '*** Begin Patch\n*** Add File: note.txt\n+Say "hello".\n*** End Patch\n'
    served.script.answer(when="Write a note.", text=tool_call("apply_patch", input=patch))
    served.script.answer(when="A note.txt", text="It is written.")

    assert answer_in(codex("Write a note.")) == "It is written."
    assert (project / "note.txt").read_text() == 'Say "hello".\n'
    served.check_prefix_cache(requests=2)


def test_a_tool_in_a_namespace_runs(served, codex):
    served.script.answer(when="What is the goal?", text=tool_call("goals.get_goal"))
    served.script.answer(when='"goal":null', text="There is none.")
    assert answer_in(codex("What is the goal?")) == "There is none."


def test_an_overlong_prompt_is_recognised(codex):
    events = codex("1" * CONTEXT)  # Each digit is a token.
    assert "ran out of room in the model's context window" in events[-1]["error"]["message"]
