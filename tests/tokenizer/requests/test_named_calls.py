"""A completion in the formats that name a tool in markup: its stop tokens, and its grammar on demand."""

import json
from functools import cache

import pytest

from scripts.train_tiny_diffusion import FOLDER
from shoal.tokenizer.chat.tool_formats import TOOL_FORMATS
from shoal.tokenizer.requests.completion import CompletionState, WeightsId
from shoal.tokenizer.requests.validation import make_plan
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Output
from tests.tokenizer.chat.format_templates import check_of
from tests.tokenizer.chat.templates import TOOLS, chat

ARGUMENTS = '{"city": "Oslo"}'
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    @cache
    def vocabulary_of(name):
        folder, tokenizer = tmp_path_factory.mktemp(name), check_of(name).tokenizer
        tokenizer.save_pretrained(folder)
        config = json.loads((FOLDER / "config.json").read_text()) | {"vocab_size": len(tokenizer)}
        (folder / "config.json").write_text(json.dumps(config))
        return Vocabulary(folder)

    def run(name, text, **fields):
        """Gives the completion the tokens of `text` until it stops, as a worker would."""
        check, vocabulary = check_of(name), vocabulary_of(name)
        request = pb.GenerateRequest(chat=chat(tools=TOOLS), **fields)
        plan = make_plan(request, [1], check.template.render(request.chat).reply, vocabulary)
        state = CompletionState(0, plan, vocabulary.pieces)
        for token in check.encode(text):
            if not state.finish_reason:
                state.needs_new_attempt = False
                state.add(Output(tokens=[token]), WeightsId("", ""))
        return state, state.take()

    return run


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *((name, TOOL_FORMATS[name].write("weather", {"city": "Oslo"})) for name in ("gemma4", "glm")),
        ("harmony", f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"),
        ("harmony", f"{THOUGHT} to=functions.weather<|channel|>commentary json<|message|>"),
    ],
)
def test_a_formats_own_token_ends_its_calls_and_no_stop_string_cuts_them(complete, name, call):
    text = call + ARGUMENTS * (name == "harmony") + TOOL_FORMATS[name].stop + "more"
    state, completion = complete(name, text, stopping={"strings": ["Oslo"]})
    assert (completion.finish_reason, completion.text) == (pb.FINISH_REASON_TOOL_CALLS, "")
    assert [(each.name, each.arguments) for each in completion.tool_calls] == [("weather", ARGUMENTS)]
    assert state.calls_by_enforced == {True: 1}


@pytest.mark.parametrize("end", ["<|end|>", "<|return|>"])
def test_harmonys_end_stops_only_a_final_message(complete, end):
    preamble = "<|channel|>commentary<|message|>Well. <|end|><|start|>assistant"
    state, completion = complete("harmony", f"{THOUGHT}{preamble}<|channel|>final<|message|>Hi{end}more")
    assert (completion.reasoning, completion.text) == ("Hm", "Well. Hi")
    assert (completion.finish_reason, state.constraint_from) == (pb.FINISH_REASON_STOP, None)


def test_a_mention_of_an_opener_starts_no_grammar(complete):
    state, completion = complete("glm", "Write <tool_call> first.<|im_end|>")
    assert (completion.text, state.constraint_from) == ("Write <tool_call> first.", None)
