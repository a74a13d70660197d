"""Claude Code, set up as in docs/clients.md. Its tools really run."""

import pytest

from tests.clients.installed import NODE_MODULES, run_agent
from tests.clients.served import API_KEY, MODEL
from tests.scripted_model import CONTEXT, tool_call

pytestmark = pytest.mark.clients

# The package's launcher for an installation that ran no scripts.
CLAUDE = ["node", NODE_MODULES / "@anthropic-ai/claude-code/cli-wrapper.cjs"]


@pytest.fixture
def claude(served, project, home):
    """Runs one turn, and returns its summary."""
    env = {
        "ANTHROPIC_BASE_URL": served.url,
        "ANTHROPIC_API_KEY": API_KEY,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": MODEL,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    command = [*CLAUDE, "--output-format", "json", "--print"]
    return lambda *arguments: run_agent([*command, *arguments], project, home, env)[-1]


def test_a_command_runs_and_later_requests_hit_the_cache(served, claude, project):
    (project / "tide.txt").write_text("High water is at noon.")
    served.script.answer(when="When is the tide?", text=tool_call("Bash", command="cat tide.txt"))
    served.script.answer(when="High water is at noon.", text="At noon.")
    served.script.answer(when="Are you sure?", text="Quite sure.")

    assert claude("When is the tide?")["result"] == "At noon."
    last = claude("--continue", "Are you sure?")
    assert last["result"] == "Quite sure."
    served.check_prefix_cache(requests=3, user_turns=[2])
    assert last["usage"]["cache_read_input_tokens"] == served.check_answered(3)[-1]["cached_tokens"]


def test_a_deferred_tool_is_loaded_and_run_without_spoiling_the_cache(served, claude):
    served.script.answer(when="Is a job planned?", text=tool_call("ToolSearch", query="select:CronList"))
    served.script.answer(when='"name": "CronList"', text=tool_call("CronList"))
    served.script.answer(when="No scheduled jobs", text="None is.")
    assert claude("Is a job planned?")["result"] == "None is."
    served.check_prefix_cache(requests=3)


def test_an_overlong_prompt_is_recognised(claude):
    assert claude("1" * CONTEXT)["terminal_reason"] == "prompt_too_long"  # Each digit is a token.
