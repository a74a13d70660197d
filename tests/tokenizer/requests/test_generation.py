"""What a request makes of its workers' output, whatever attempt that comes from."""

import pytest
from opentelemetry.trace import INVALID_SPAN

from shoal.common.errors import RequestError
from shoal.common.settings import TokenizerSettings
from shoal.rpc.calls import IncomingCall
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.cost.budget import Budget, Reservation
from shoal.tokenizer.requests import call_cost
from shoal.tokenizer.requests.completion import WeightsId
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.tokenizer.requests.validation import make_plan
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1.cluster_pb2 import Output, Returned, Task
from shoal.v1.inference_pb2 import GenerateRequest


@pytest.fixture(scope="module")
def vocabulary(real_model):
    return Vocabulary(real_model, TokenizerSettings())


@pytest.fixture
def budget():
    return Budget("replies", 1_000)


@pytest.fixture
def generation(vocabulary, budget):
    plan = make_plan(GenerateRequest(text="x"), [1], ReplySpec(), vocabulary)
    cost = call_cost.CallCost(Reservation(budget), streamed=True)
    return GenerationState(
        plan, ModelChoice(), vocabulary.pieces, IncomingCall("Generate", INVALID_SPAN, None), cost
    )


def give(generation, attempt, offset, token):
    generation.receive(Output(attempt=attempt, offset=offset, tokens=[token]), "w", WeightsId("v", "f"))


async def test_a_new_attempt_goes_on_from_the_tokens_so_far_and_the_old_ones_output_is_dropped(generation):
    give(generation, generation.next_attempt().attempt, 0, 500)
    job = generation.next_attempt()
    assert (list(Task.FromString(job.task).sequences[0].tokens), job.weights_fingerprint) == ([500], "f")
    give(generation, 1, 1, 501)
    give(generation, 2, 1, 502)
    assert not generation.on_returned(Returned(attempt=1, lost=True))
    assert [list(each.completion.token_ids) for each in await generation.deltas()] == [[500, 502]]


def test_only_deaths_without_a_token_in_between_count_toward_running_alone(generation):
    alone = []
    for token, lost in [(None, True), (500, True), (None, False), (None, True), (None, True), (None, True)]:
        job = generation.next_attempt()
        alone.append(job.alone)
        if token:
            give(generation, job.attempt, 0, token)
        again = generation.on_returned(Returned(attempt=job.attempt, lost=lost))
    assert (alone, again) == ([False] * 5 + [True], False)


def test_a_token_clears_the_count_of_deaths_even_if_the_scheduler_never_returns_that_attempt(generation):
    for _ in range(2):
        generation.on_returned(Returned(attempt=generation.next_attempt().attempt, lost=True))
    isolated = generation.next_attempt()
    give(generation, isolated.attempt, 0, 500)
    assert (isolated.alone, generation.next_attempt().alone) == (True, False)


async def test_unread_output_is_bounded_and_what_there_is_still_arrives(generation, vocabulary, monkeypatch):
    monkeypatch.setattr(call_cost, "MAX_REPLY_BYTES", 3 * (3 + len(vocabulary.pieces[500])))
    generation.next_attempt()
    for offset in range(10):  # A caller that keeps up may read any amount.
        give(generation, 1, offset, 500)
        await generation.deltas()
    for offset in range(10, 13):  # The chunk that was taken last counts until the next is asked for.
        assert not generation.done
        give(generation, 1, offset, 500)
    assert len((await generation.deltas())[0].completion.token_ids) == 3
    with pytest.raises(RequestError, match="unread; read the stream sooner"):
        await generation.deltas()


async def test_with_the_budget_full_only_a_caller_that_falls_behind_fails(generation, budget):
    generation.next_attempt()
    budget.used = budget.size
    give(generation, 1, 0, 500)
    assert (generation.done, budget.used > budget.size) == (False, True)
    generation.receive(Output(attempt=1, offset=1, tokens=[500] * 20_000), "w", WeightsId("v", "f"))
    with pytest.raises(RequestError) as refusal:
        await generation.wait_until_done()
    assert (refusal.value.reason, refusal.value.retry_after) == ("MEMORY_FULL", 1.0)
