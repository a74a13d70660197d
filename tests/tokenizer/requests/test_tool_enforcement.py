"""Where a reply's constrained text begins, and what a request does there. The tests play the worker."""

import json
import random
import shutil
from functools import cache

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import INVALID_SPAN

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import IncomingCall
from shoal.rpc.failures import failure_of
from shoal.tokenizer.cost.budget import Budget, Reservation
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.completion import WeightsId
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.tokenizer.requests.validation import make_plan
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Output, Score, Task
from tests.tokenizer.chat.templates import LLAMA, QWEN, TOOLS, chat, chat_template, tokenizer
from tests.worker.grammar.walking import STOP, WIDTH, Walker, allowed_ids

SMOL = ""
ARGUMENTS = '{"city": "Oslo"}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
BARE = OBJECT.replace("arguments", "parameters")
REFUSAL = RequestError(Code.INVALID_ARGUMENT, "it is too costly", "GRAMMAR_TOO_COSTLY")


class Scene:
    """One request, and a worker that writes what the test says."""

    def __init__(self, folder, template, span=INVALID_SPAN, **fields):
        self.vocabulary, self.walker = load(folder)
        request = pb.GenerateRequest(**{"chat": chat(tools=TOOLS)} | fields)
        plan = make_plan(request, [1], chat_template(template).render(request.chat).reply, self.vocabulary)
        cost = CallCost(Reservation(Budget("replies", 2**20)), streamed=True)
        self.generation = GenerationState(
            plan, ModelChoice(), self.vocabulary.pieces, IncomingCall("Generate", span, None), cost
        )
        self.tasks = []
        self.send()

    def send(self):
        self._job = self.generation.next_attempt()
        self.tasks.append(Task.FromString(self._job.task))

    def receive(self, **fields):
        self.generation.receive(Output(attempt=self._job.attempt, **fields), "w", WeightsId("v", "f"))

    def fail(self, error=REFUSAL):
        self.receive(failure=failure_of(0, error))
        if self.generation.needs_new_attempt:
            self.send()

    def write(self, tokens, step=1, index=0, refuses=False):
        """Gives the completion what it lacks of `tokens`, `step` at a time, and follows its new attempts."""
        completion = self.generation.completions[index]
        while not (self.generation.done or completion.finish_reason) and len(completion.tokens) < len(tokens):
            if refuses and self.tasks[-1].HasField("constraint"):
                self.fail()
            part = tokens[(offset := len(completion.tokens)) : offset + step]
            self.receive(
                completion=index,
                offset=offset,
                tokens=part,
                scores=[Score(logprob=-each) for each in part],
                passes=[1] * len(part),
                finish_reason=pb.FINISH_REASON_STOP if part[-1] == STOP else 0,
            )
            if self.generation.needs_new_attempt:
                self.send()

    def answer(self, text, **options):
        self.write([*self.walker.encode(text), STOP], **options)
        return self.take()

    def take(self):
        """The text, and each call's name and arguments, since the last time."""
        completion = self.generation.completions[0].take()
        return completion.text, [(each.name, each.arguments) for each in completion.tool_calls]

    @property
    def unenforced(self):
        return list(self.generation.diagnostics.unenforced)


@cache
def load(folder):
    return Vocabulary(folder), Walker(folder)


@pytest.fixture(scope="module")
def scene_for(tmp_path_factory, real_model):
    @cache
    def folder_for(template):
        folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer(template).save_pretrained(folder)
        shutil.copyfile(real_model / "generation_config.json", folder / "generation_config.json")
        config = json.loads((real_model / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"vocab_size": WIDTH}))
        return folder

    return lambda template=SMOL, **fields: Scene(folder_for(template), template, **fields)


def spell(scene, text, chance):
    """Any tokens that spell `text`, so that a marker may end in the middle of one."""
    numbers = {piece: number for number, piece in enumerate(scene.vocabulary.pieces)}
    rest, tokens = text.encode(), []
    while rest:
        piece = chance.choice([rest[:size] for size in range(1, len(rest) + 1) if rest[:size] in numbers])
        rest, tokens = rest[len(piece) :], [*tokens, numbers[piece]]
    return [*tokens, STOP]


@pytest.mark.parametrize(
    ("template", "prose", "calls", "count"),
    [
        (SMOL, "", CALL, 1),
        (SMOL, "Use <tool_call> {so}: ", f"{CALL}\n{CALL}", 2),
        (SMOL, "Well. ", f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", 2),
        (SMOL, "", f"<tool_call>[\n  {OBJECT}\n]</tool_call>", 1),
        (SMOL, "", f'<tool_call> {{ "name":"weather","arguments":{ARGUMENTS}\n}}</tool_call>\n', 1),
        (QWEN, "", f"<think>{CALL}</think>\n\n{CALL}", 1),
        (LLAMA, "", f"\n{BARE}; {BARE}", 2),
        (LLAMA, "", f'{{"type": "function", {BARE[1:]}', 1),
        (LLAMA, "", f"<|python_tag|>{BARE}", 1),
    ],
)
async def test_the_grammar_takes_over_at_a_call_however_it_is_spelled(
    scene_for, template, prose, calls, count
):
    for seed in range(8):
        tokens = spell(scene_for(template), prose + calls, random.Random(seed))
        cuts = set()
        for step in (1, 5, 1_000):
            (scene := scene_for(template, logprobs={})).write(tokens, step)
            free, constrained = scene.tasks
            assert (free.HasField("constraint"), free.constraint_on_demand) == (False, False)
            cuts.add((len(constrained.sequences[0].tokens), constrained.sequences[0].constraint_from))
            assert scene.take() == (prose, [("weather", ARGUMENTS)] * count)
            usage, completion = scene.generation.usage(), scene.generation.completions[0]
            assert usage.completion_tokens == usage.decode_passes == completion.scores.tokens == len(tokens)
            assert (completion.calls_by_enforced, scene.unenforced) == ({True: count}, [])
        ((_, start),) = cuts
        grammar = await scene.walker.grammars.get(constrained.constraint)
        assert STOP in allowed_ids(grammar, tokens[:-1], skipped_tokens=start)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (SMOL, "Calls go between <tool_call> and </tool_call>, or <tool_call>[like this]."),
        (SMOL, f"{OBJECT} <tool_call>{{}}"),
        (LLAMA, '{"name": "Ann", "parameters": {}}'),
        (LLAMA, '{"name": "weather", "kind": "tool"}'),
        (LLAMA, '{"type": "function", "arity": 2}'),
        (LLAMA, f"Like {BARE}"),
        (LLAMA, "<|python_tag|>print(1)"),
    ],
)
def test_a_reply_without_a_call_takes_one_attempt_and_no_grammar(scene_for, template, text):
    scene = scene_for(template)
    assert (scene.answer(text), scene.unenforced) == ((text, []), [])
    assert [each.HasField("constraint") for each in scene.tasks] == [False]


@pytest.mark.parametrize("template", [SMOL, QWEN, LLAMA], ids=["smol", "qwen", "llama"])
async def test_after_its_head_a_call_can_only_be_valid_and_end_the_turn(scene_for, template):
    scene, call = scene_for(template), BARE if template == LLAMA else CALL
    scene.answer(call)
    constraint, start = scene.tasks[1].constraint, scene.tasks[1].sequences[0].constraint_from
    for text in (call.replace("weather", "news"), call.replace("city", "town"), f"{call}\nIt is cold."):
        assert not await scene.walker.accepts(constraint, text, skipped_tokens=start)
    # A worker that does not know constraint_from must refuse the grammar, not force calls on every sequence.
    assert start == 0 or not await scene.walker.accepts(constraint, call)


@pytest.mark.parametrize(("parameters", "is_open"), [('{"type": "object"}', True), ("", False)])
async def test_a_schema_that_lists_nothing_takes_any_arguments(scene_for, parameters, is_open):
    scene = scene_for(chat=chat(tools=[pb.Tool(name="weather", parameters=parameters)]))
    scene.answer(CALL)
    constraint, start = scene.tasks[1].constraint, scene.tasks[1].sequences[0].constraint_from
    assert await scene.walker.accepts(constraint, CALL, skipped_tokens=start) == is_open
    tools = [pb.Tool(name="weather", parameters=parameters)]
    required = scene_for(QWEN, chat=chat(tools=tools, tool_choice={"mode": pb.TOOL_MODE_REQUIRED}))
    grammar = pb.Constraint(ebnf=required.tasks[0].constraint.ebnf)
    assert await required.walker.accepts(grammar, CALL) == is_open


async def test_a_bare_call_to_a_strict_tool_may_follow_a_newline(scene_for):
    scene = scene_for(LLAMA, chat=STRICT)
    assert await scene.walker.accepts(scene.tasks[0].constraint, f"\n{BARE}")
    assert scene.answer(f"\n{BARE}") == ("", WEATHER)


def test_only_the_completion_that_began_a_call_is_constrained(scene_for):
    scene = scene_for(n=2)
    scene.write(scene.walker.encode("Let me see"), index=1)
    scene.write(scene.walker.encode(CALL)[:-3])
    assert [each.HasField("constraint_from") for each in scene.tasks[-1].sequences] == [True, False]
    scene.answer(CALL)
    scene.send()
    assert not scene.tasks[-1].HasField("constraint")


@pytest.mark.parametrize("refuses", [False, True], ids=["enforced", "free"])
def test_an_output_prefix_leaves_out_just_what_a_stream_had_sent(scene_for, refuses):
    tokens = [*scene_for().walker.encode(f"Well. {CALL}\n{CALL}"), STOP]
    for cut in range(1, len(tokens)):
        (first := scene_for()).write(tokens[:cut], refuses=refuses)
        first.take()
        first.write(tokens, refuses=refuses)
        (second := scene_for(output_prefix=tokens[:cut])).write(tokens, refuses=refuses)
        assert second.take() == first.take()


def test_arguments_stream_under_the_grammar_and_come_whole_without_it(scene_for):
    tokens = scene_for().walker.encode(CALL.partition("slo")[0])
    for refuses, calls in [(False, [("weather", '{"city": "O')]), (True, [])]:
        (scene := scene_for()).write(tokens, refuses=refuses)
        assert scene.take() == ("", calls)


def test_when_the_grammar_is_refused_a_malformed_call_is_text(scene_for):
    scene, text = scene_for(), CALL.replace('"Oslo"', "Oslo")
    assert scene.answer(text, refuses=True) == (text, [])
    assert [each.HasField("constraint") for each in scene.tasks] == [False, True, False]
    assert scene.unenforced == ["Calls are not held to their schemas: it is too costly."]


@pytest.mark.parametrize(("ending", "fails"), [('"Oslo"}}', False), ("Oslo}}", True), ('"Os', True)])
def test_a_call_that_loses_its_grammar_midway_is_never_left_broken(scene_for, ending, fails):
    scene, head = scene_for(), CALL.partition(' "Oslo')[0]
    scene.write(scene.walker.encode(head))
    scene.fail()
    scene.write([*scene.walker.encode(head), *scene.walker.encode(f" {ending}"), STOP])
    assert scene.generation.failure == (Code.INTERNAL if fails else None)
    assert fails or scene.take() == ("", [("weather", ARGUMENTS)])


def test_the_span_shows_a_call_beginning_and_its_grammar_failing(scene_for):
    span = TracerProvider().get_tracer("test").start_span("request")
    scene_for(span=span).answer(CALL, refuses=True)
    assert [each.name for each in span.events] == ["tool call begun", "tool grammar dropped"]


def test_the_deadline_is_no_reason_to_drop_the_grammar(scene_for):
    scene = scene_for()
    scene.write(scene.walker.encode(CALL)[:-3])
    scene.fail(RequestError(Code.DEADLINE_EXCEEDED, "the deadline passed"))
    assert scene.generation.failure == Code.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("template", "text", "fields", "words"),
    [
        (SMOL, CALL, {"stopping": {"min_tokens": 1}}, "stopping.min_tokens"),
        (LLAMA, BARE.replace("parameters", "arguments"), {}, "in a form"),
    ],
)
def test_a_call_that_had_no_grammar_is_reported(scene_for, template, text, fields, words):
    scene = scene_for(template, **fields)
    assert (scene.answer(text), len(scene.tasks)) == (("", [("weather", ARGUMENTS)]), 1)
    assert [words in each for each in scene.unenforced] == [True]
    (quiet := scene_for(template, **fields)).answer("Hello")
    assert not quiet.unenforced


def test_what_workers_leave_out_is_reported_once(scene_for):
    scene = scene_for(chat=chat(tools=TOOLS, tool_choice={"mode": pb.TOOL_MODE_REQUIRED}))
    for sentences in (["a", "b"], ["b", "c"]):
        scene.receive(unenforced=sentences)
        scene.send()
    assert scene.unenforced == ["a", "b", "c"]


def test_with_no_call_allowed_ignore_eos_is_served(scene_for):
    none = chat(tools=TOOLS, tool_choice={"mode": pb.TOOL_MODE_NONE})
    scene = scene_for(chat=none, stopping={"ignore_eos": True})
    scene.write(scene.walker.encode(CALL))
    assert (scene.take(), scene.tasks[0].HasField("constraint")) == ((CALL, []), False)


STRICT = chat(tools=[pb.Tool(name="weather", strict=True, parameters=TOOLS[0].parameters)])
REQUIRED = chat(tools=TOOLS, tool_choice={"mode": pb.TOOL_MODE_REQUIRED})
TAG = {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}
DOCUMENT = {"chat": chat(), "constraint": {"json_schema": "{}"}}
TAGGED = {"chat": chat(), "constraint": {"structural_tag": json.dumps(TAG)}}
WEATHER = [("weather", ARGUMENTS)]


@pytest.mark.parametrize(
    ("template", "fields", "text", "expected"),
    [
        (SMOL, {}, f"Well. {CALL}", ("Well. ", WEATHER)),
        (SMOL, {}, f"Well.\n{CALL}", ("Well.", [])),
        (SMOL, {}, "Use <tool_call>\nlike this", ("Use <tool_call>", [])),
        (SMOL, {"chat": STRICT}, f"Well. {CALL}", ("Well. ", WEATHER)),
        (SMOL, {"chat": STRICT}, f"In Oslo {CALL}", ("In ", [])),
        (LLAMA, {}, BARE, ("", WEATHER)),
        (LLAMA, {}, ARGUMENTS, ("{", [])),
        (SMOL, DOCUMENT, ARGUMENTS, (ARGUMENTS, [])),
        (QWEN, DOCUMENT, ARGUMENTS, (ARGUMENTS, [])),
        (QWEN, DOCUMENT, f"<think>a</think>{ARGUMENTS}", (ARGUMENTS, [])),
        (QWEN, DOCUMENT, f"<think>Oslo</think>{ARGUMENTS}", (ARGUMENTS, [])),
        (QWEN, {"chat": REQUIRED}, f"<think>Oslo</think>{CALL}", ("", WEATHER)),
        (QWEN, {}, f"<think>Oslo</think>{CALL}", ("", [])),
        (SMOL, TAGGED, f"So <f>{ARGUMENTS}</f>", (f"So <f>{ARGUMENTS}</f>", [])),
        (SMOL, TAGGED, f"Oslo <f>{ARGUMENTS}</f>", ("", [])),
    ],
)
def test_a_stop_string_acts_only_outside_the_constrained_text(scene_for, template, fields, text, expected):
    for seed in range(8):
        scene = scene_for(template, stopping={"strings": ["\n", '"', "Oslo"]}, **fields)
        scene.write(spell(scene, text, random.Random(seed)))
        assert scene.take() == expected


def test_a_stop_token_acts_only_outside_the_constrained_text(scene_for):
    (colon,) = scene_for().walker.encode('":')
    for text, expected in [(CALL, ("", WEATHER)), (f'a": {CALL}', ("a", []))]:
        scene = scene_for(stopping={"token_ids": [colon]})
        assert scene.answer(text) == expected
        assert colon not in scene.tasks[0].stop_ids


def test_without_a_grammar_a_stop_string_acts_again_after_the_call(scene_for):
    scene = scene_for(stopping={"strings": ["Oslo"]})
    assert scene.answer(f"{CALL}In Oslo it is cold.", refuses=True) == ("In ", WEATHER)
