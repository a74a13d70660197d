"""Each agent framework, on its default settings, through each API that it can speak."""

import json
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import NamedTuple
from urllib.request import Request, urlopen

import pytest

from tests.clients.installed import Program, ProgramError
from tests.clients.served import API_KEY, MODEL
from tests.harness import wait_until
from tests.scripted_model import CONTEXT, tool_call

pytestmark = pytest.mark.clients

QUESTION = "How cold is Oslo?"
RESULT = "<tool_response>\nOslo has 7 degrees\n</tool_response>"
WEATHER = {"city": "Oslo", "degrees": 7}


class Route(NamedTuple):
    framework: str
    api: str
    # Some frameworks take a structured answer as a call to a tool of their own. None means as JSON text.
    answer_tool: str | None
    answer_tool_beside_others: str | None
    overlong_error: str | None = None  # the exception by which it tells its caller to shorten the history


ROUTES = [
    Route("agents_sdk", "responses", None, None),
    Route("pydantic_ai", "responses", "final_result", "final_result"),
    Route("pydantic_ai", "chat", "final_result", "final_result"),
    Route("pydantic_ai", "messages", "final_result", "final_result"),
    Route("langchain", "chat", None, "Weather", "ContextOverflowError"),
    Route("langchain", "responses", None, "Weather", "ContextOverflowError"),
    Route("langchain", "messages", "Weather", "Weather", "ContextOverflowError"),
    Route("litellm", "chat", None, None, "ContextWindowExceededError"),
    Route("litellm", "messages", "json_tool_call", "json_tool_call", "ContextWindowExceededError"),
]


def each_of(routes):
    return pytest.mark.parametrize("route", routes, ids=lambda route: f"{route.framework}-{route.api}")


@pytest.fixture(scope="module")
def program_for(module_served, tmp_path_factory):
    env = {
        "OPENAI_BASE_URL": f"{module_served.url}/v1",
        "OPENAI_API_KEY": API_KEY,
        "ANTHROPIC_BASE_URL": module_served.url,
        "ANTHROPIC_API_KEY": API_KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    with ExitStack() as stack:

        @cache
        def start(framework):
            program = Program(f"with_{framework}", tmp_path_factory.mktemp("home"), env)
            return stack.enter_context(closing(program))

        yield start


@pytest.fixture(params=["whole", "streamed"])
def ask(request, program_for, route):
    defaults = {"question": QUESTION, "with_tool": False, "structured": False}
    streamed = request.param == "streamed"
    return partial(
        program_for(route.framework).ask, api=route.api, model=MODEL, streamed=streamed, **defaults
    )


def structured_answer(tool):
    # The words after the JSON would spoil it, unless the cluster holds the model to the schema.
    return tool_call(tool, **WEATHER) if tool else f"{json.dumps(WEATHER)} I hope that helps."


@each_of(ROUTES)
def test_a_tool_loop_ends_in_an_answer(served, ask):
    served.script.answer(when=QUESTION, text=tool_call("get_weather", city="Oslo"))
    served.script.answer(when=RESULT, text="It has 7 °C.")
    assert ask(with_tool=True) == "It has 7 °C."
    served.check_prefix_cache(requests=2)


@each_of(ROUTES)
def test_a_structured_answer_is_parsed(served, ask, route):
    served.script.answer(when=QUESTION, text=structured_answer(route.answer_tool))
    assert ask(structured=True) == WEATHER
    served.check_answered(1)


@each_of(ROUTES)
def test_a_structured_answer_follows_a_tool_call(served, ask, route):
    served.script.answer(when=QUESTION, text=tool_call("get_weather", city="Oslo"))
    served.script.answer(when=RESULT, text=structured_answer(route.answer_tool_beside_others))
    assert ask(with_tool=True, structured=True) == WEATHER
    served.check_answered(2)


@each_of([route for route in ROUTES if route.overlong_error])
def test_an_overlong_prompt_is_recognised(served, ask, route):
    with pytest.raises(ProgramError) as raised:
        ask(question="word " * CONTEXT)
    assert route.overlong_error in raised.value.types, raised.value


def test_an_ignored_field_would_fail_these_tests(served):
    body = json.dumps({"prompt": "a", "max_tokens": 1, "mood": "calm"}).encode()
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with urlopen(Request(f"{served.url}/v1/completions", body, headers)) as response:
        assert response.headers["shoal-ignored"] == "mood"
    assert "mood" in wait_until(served.warnings, "the warning")[0]
    served.forget()
