"""How a request's inputs become jobs, and what it makes of their vectors, whatever happens to them."""

import math
import struct

import numpy as np
import pytest
from opentelemetry.trace import INVALID_SPAN

from shoal.checkpoint.model_card import PoolingCard
from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import IncomingCall
from shoal.tokenizer.embedding import pooling_state
from shoal.tokenizer.embedding.planning import EncodedInput, PoolingPlan
from shoal.tokenizer.embedding.replies import embed_response, rerank_response
from shoal.tokenizer.requests.completion import WeightsId
from shoal.v1.cluster_pb2 import Output, Returned, Task
from shoal.v1.inference_pb2 import FINISH_REASON_STOP


class Scene:
    """Plays the scheduler stream and the workers. An input's vector is its index, unless it is given."""

    def __init__(self, lengths, dimensions=1, kept=None, accepted=True, **card):
        card = PoolingCard(**{"is_reranker": False, "dimensions": dimensions} | card)
        inputs = [EncodedInput(bytes(4 * length), 0, False) for length in lengths]
        plan = PoolingPlan("id", 0, "texts", card, kept or dimensions, inputs=inputs, tokens=sum(lengths))
        self.out, self.closes = {}, []  # `out` has each open job's current attempt.
        self.state = pooling_state.PoolingState(plan, IncomingCall("Embed", INVALID_SPAN, None), self.send)
        self.state.send_jobs()
        if accepted:
            self.first.on_accepted()

    def send(self, job):
        job.send_close = lambda close: (self.out.pop(job), self.closes.append(close.code))
        self.out[job] = job.next_attempt()

    @property
    def first(self):
        return next(iter(self.out))

    def inputs(self, job):
        return [each.index for each in Task.FromString(self.out[job].task).inputs]

    def answer(self, job, count=None, worker="w1", weights="A", vectors=None):
        attempt = self.out[job].attempt
        for index in self.inputs(job)[:count]:
            vector = np.array([index] if vectors is None else vectors[index], "<f4").tobytes()
            output = Output(
                attempt=attempt, completion=index, vector=vector, finish_reason=FINISH_REASON_STOP
            )
            if not job.done:
                job.receive(output, worker, WeightsId("", weights))

    def lose(self, job):
        if job.on_returned(Returned(attempt=self.out[job].attempt, lost=True)):
            self.send(job)

    def finish(self, **options):
        """Returns how many inputs ran."""
        ran = 0
        while self.out:
            ran += len(self.inputs(self.first))
            self.answer(self.first, **options)
        return ran

    def values(self):
        return [list(each.values) for each in embed_response(self.state, "m").embeddings]


def test_jobs_are_bounded_in_inputs_and_tokens_and_a_long_input_runs_alone():
    scene = Scene([1] * 33 + [5_000, 1_024, 1_024, 1])
    shapes = [(each.sequences, each.prompt_tokens, each.longest_input) for each in scene.out.values()]
    assert shapes == [(32, 32, 1), (1, 1, 1), (1, 5_000, 5_000), (2, 2_048, 1_024), (1, 1, 1)]


def test_few_jobs_are_out_at_a_time_and_more_as_more_workers_answer():
    scene = Scene([2_048] * 100)
    counts = [len(scene.out)]
    for worker in ("w1", "w1", "w2", "w3"):
        scene.answer(scene.first, worker=worker)
        counts.append(len(scene.out))
    assert counts == [6, 6, 6, 10, 14]
    scene.finish()
    assert (scene.state.done, scene.closes) == (True, [0] * 100)
    assert scene.values() == [[index] for index in range(100)]


def test_a_full_queue_can_refuse_a_request_only_at_its_first_job():
    scene = Scene([2_048] * 7, accepted=False)
    assert len(scene.out) == 1
    scene.first.on_accepted()
    assert [each.resumed for each in scene.out.values()] == [False] + [True] * 5


def test_after_a_loss_only_the_unfinished_inputs_are_sent_again():
    scene = Scene([3] * 5)
    scene.answer(job := scene.first, 2)
    scene.lose(job)
    assert (scene.inputs(job), scene.out[job].prompt_tokens) == ([2, 3, 4], 9)
    late = Output(attempt=1, completion=2, vector=struct.pack("<f", -1), finish_reason=FINISH_REASON_STOP)
    job.receive(late, "w1", WeightsId("", "A"))
    scene.finish(worker="w2")
    assert (scene.values(), scene.state.diagnostics.moves) == ([[0], [1], [2], [3], [4]], 1)


async def test_a_job_that_kills_workers_runs_alone_and_then_fails_even_if_its_first_inputs_finish():
    scene, alone = Scene([3] * 4 + [2_048]), []
    for _ in range(3):
        alone.append(scene.out[scene.first].alone)
        scene.answer(scene.first, 1)
        scene.lose(scene.first)
    assert (alone, scene.closes) == ([False, False, True], [Code.INTERNAL] * 2)
    with pytest.raises(RequestError, match="3 workers died under the job of texts 3,"):
        await scene.state.wait_until_done()


async def test_an_abort_of_one_job_ends_them_all():
    scene = Scene([2_048] * 100)
    scene.first.abort()
    assert (scene.out, scene.closes) == ({}, [Code.CANCELLED] * 6)
    with pytest.raises(RequestError, match="aborted"):
        await scene.state.wait_until_done()


def test_a_vector_of_other_weights_is_made_again_while_a_worker_has_the_first_ones():
    scene = Scene([2_048] * 3)
    scene.answer(scene.first, weights="A")
    scene.answer(scene.first, weights="B", vectors={1: [-1]})
    assert [(scene.inputs(job), sent.weights_fingerprint) for job, sent in scene.out.items()][-1] == (
        [1],
        "A",
    )
    assert (scene.finish(weights="A"), scene.values()) == (2, [[0], [1], [2]])


def test_once_no_worker_has_the_first_weights_every_vector_is_made_again():
    scene = Scene([2_048] * 10)
    for _ in range(8):
        scene.answer(scene.first, weights="A", vectors=[[-1]] * 10)
    assert scene.finish(weights="B") == 10
    embeddings = embed_response(scene.state, "m").embeddings
    assert [(*each.values, each.weights_fingerprint) for each in embeddings] == [(n, "B") for n in range(10)]


async def test_weights_that_never_hold_still_end_the_request():
    scene = Scene([2_048] * 10)
    for version in range(100):
        if scene.out:
            scene.answer(scene.first, weights=str(version))
    assert scene.state.done
    with pytest.raises(RequestError, match="the weights changed 5 times"):
        await scene.state.wait_until_done()


@pytest.mark.parametrize("kept", [1, 7, 384, 4_095])
def test_a_vector_is_cut_and_then_normalised_to_the_same_bits_in_any_company(kept):
    vectors = np.random.default_rng(0).standard_normal((70, 4_096), np.float32)
    vectors[1] = 0

    def finished(rows):
        scene = Scene([1] * len(rows), 4_096, kept, normalises=True)
        scene.finish(vectors=rows)
        return scene.values()

    together = finished(vectors)
    assert together == [finished([row])[0] for row in vectors]
    norms = np.linalg.norm(vectors[:, :kept], axis=1, keepdims=True).clip(1e-12)
    np.testing.assert_allclose(together, vectors[:, :kept] / norms, atol=1e-6)


def test_documents_are_ranked_by_score_and_equal_ones_keep_their_order():
    scene = Scene([1] * 5, is_reranker=True, sigmoid=True)
    scene.finish(vectors=[[-1e4], [100], [0], [200], [1]])
    ranked = [(each.index, each.score) for each in rerank_response(scene.state, "m", None).results]
    assert ranked == [(1, 1), (3, 1), (4, pytest.approx(1 / (1 + math.exp(-1)))), (2, 0.5), (0, 0)]
    assert [each.index for each in rerank_response(scene.state, "m", 2).results] == [1, 3]
