"""Block diffusion through all three services: the trained example, and random checkpoints of each family."""

import json
import random
import re
import shutil
from contextlib import closing
from functools import partial

import openai
import pytest

from scripts.train_tiny_diffusion import FOLDER, draw_case
from shoal.client import InvalidRequest
from tests.checkpoints import make_checkpoint
from tests.harness import Cluster, wait_until
from tests.worker.models.oracle import Oracle

pytestmark = pytest.mark.slow

MASK = 260
SORT = "sort 902817364555="
SEEDED = {"temperature": 0.8, "top_p": 0.9, "seed": 4}
EDITING = {"diffusion_threshold": 0.03, "diffusion_edit_threshold": 0.02, "diffusion_max_edit_passes": 2}


def random_model(folder, family, **config):
    """Like the published ones, it names code of its own, which must not be needed."""
    code = {"auto_map": {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}}
    make_checkpoint(folder, family, max_position_embeddings=32768, vocab_size=261, **code, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(FOLDER / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def trained(start_module_cluster):
    return start_module_cluster(model=FOLDER)


@pytest.fixture(scope="module")
def llada(start_module_cluster, tmp_path_factory):
    """Its block of 32 is larger than the kernels' page."""
    folder = random_model(tmp_path_factory.mktemp("llada"), "llada2_moe", mask_token_id=MASK)
    return start_module_cluster(workers=2, model=folder)


def all_at_once(cluster, requests):
    return [each.result() for each in [cluster.client.submit(**each) for each in requests]]


def check_against_transformers(cluster, size):
    oracle, model = Oracle(cluster.model, size), cluster.client.get_model()
    assert model.block_size == size
    for length in (1, size, size + 3):
        prompt = [*random.Random(length).choices(range(256), k=length), MASK, 20][-length:]
        answer = cluster.client.generate(
            prompt, max_tokens=size + 2, ignore_eos=True, diffusion_threshold=0.1
        )
        assert list(answer.token_ids) == oracle.denoise(prompt, size + 2, threshold=0.1)


def test_the_trained_model_answers_unseen_cases_at_several_tokens_a_pass(trained):
    chance = random.Random(5)
    cases = [draw_case(chance, unseen=True) for _ in range(400)]
    answers = all_at_once(trained, [{"prompt": [{"role": "user", "content": each}]} for each, _ in cases])
    assert sum(each.text == wanted for each, (_, wanted) in zip(answers, cases, strict=True)) >= 396
    tokens, passes = zip(*((len(each.token_ids), each.usage.decode_passes) for each in answers), strict=True)
    assert sum(tokens) / sum(passes) > 3.5


def test_sdar_and_llada2_give_the_tokens_of_transformers_with_the_mask_token_in_their_prompts(trained, llada):
    check_against_transformers(trained, 8)
    check_against_transformers(llada, 32)


def test_sdar_moe_does_too_in_synchronous_mode_and_with_a_block_size_from_the_flag(tmp_path):
    folder, flags = random_model(tmp_path / "model", "sdar_moe", mask_token_id=MASK), {"block_size": 6}
    worker = flags | {"diffusion_synchronous": True}
    with closing(Cluster(tmp_path, folder, worker=worker, tokenizer=flags)) as cluster:
        check_against_transformers(cluster.wait_ready(), 6)


def test_a_stream_comes_in_whole_blocks_and_passes_are_counted(trained):
    stream = trained.client.stream(SORT, logprobs=True, top_logprobs=2)
    ends = [15]
    for chunk in stream:
        ends.append(ends[-1] + len(chunk.token_ids))
    answer = stream.result()
    assert (answer.text, answer.finish_reason, answer.usage.prompt_tokens) == ("012345556789", "stop", 15)
    assert all(end % 8 == 0 for end in ends[1:-1])
    details = answer.completions[0].token_details
    assert [each.alternatives[0].token_id for each in details] == list(answer.token_ids)
    assert all(-0.5 < each.logprob <= 0 for each in details)
    options = {"max_tokens": 17, "ignore_eos": True}
    passes = [trained.client.generate(SORT, diffusion_threshold=each, **options).usage for each in (0, 1)]
    assert [each.decode_passes for each in passes] == [3, 17]


def test_an_http_request_may_change_the_filling(trained):
    url = f"http://{trained.tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none") as api:
        create = partial(api.completions.create, model=str(FOLDER), prompt=SORT, logprobs=0)
        for threshold in (0, 1):
            [choice] = create(extra_body={"diffusion": {"threshold": threshold}}).choices
            [wanted] = trained.client.generate(SORT, logprobs=True, diffusion_threshold=threshold).completions
            assert choice.logprobs.token_logprobs == list(wanted.logprobs)
        with pytest.raises(openai.BadRequestError, match="echo with logprobs has no meaning"):
            create(echo=True)


def test_every_way_of_stopping_cuts_in_mid_block(trained):
    def ends(**options):
        answer = trained.client.generate(SORT, **options)
        return answer.text, len(answer.token_ids), answer.finish_reason

    assert ends(max_tokens=3) == ("012", 3, "length")
    assert ends(stop="34") == ("012", 5, "stop")
    assert ends(stop_token_ids=trained.client.tokenize("4")) == ("0123", 5, "stop")
    assert ends(min_tokens=18, max_tokens=18)[1:] == (18, "length")
    assert ends(max_tokens=0) == ("", 0, "length")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-4]{6}-[a-c]{9}"}, r"[0-4]{6}-[a-c]{9}"),
        ({"choices": ["yes", "no way at all"]}, "yes|no way at all"),
        ({"ebnf": 'root ::= "(" [0-9]{12} ")"'}, r"\([0-9]{12}\)"),
        (
            {"json_schema": {"type": "array", "items": {"enum": [1]}, "minItems": 3, "maxItems": 3}},
            r"\[\s*1\s*(,\s*1\s*){2}]",
        ),
        (
            {
                "structural_tag": {
                    "structures": [{"begin": "23=", "schema": {"const": 1}, "end": ";"}],
                    "triggers": ["23"],
                }
            },
            "(?s)0123=1;.*",
        ),
    ],
)
def test_every_kind_of_constraint_holds(trained, constraint, pattern):
    for completion in trained.client.generate(SORT, n=3, max_tokens=200, **SEEDED, **constraint).completions:
        assert re.fullmatch(pattern, completion.text)


def test_a_grammar_that_the_model_agrees_with_costs_no_passes(trained):
    free, held = (trained.client.generate(SORT, **each) for each in ({}, {"regex": "[0-9]+"}))
    assert (held.text, held.usage.decode_passes) == (free.text, free.usage.decode_passes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_logprobs": True}, "prompt_logprobs has no meaning"),
        ({"repetition_penalty": 1.1}, "repetition_penalty has no meaning"),
        ({"presence_penalty": 1}, "presence_penalty has no meaning"),
        ({"logit_bias": {MASK: 5}}, "mask token"),
        ({"diffusion_threshold": float("nan")}, "diffusion.threshold"),
        ({"diffusion_edit_threshold": 1.5}, "diffusion.edit_threshold"),
        ({"diffusion_max_edit_passes": 10**6}, "diffusion.max_edit_passes"),
        ({"diffusion_edit_threshold": 0, "regex": "a"}, "cannot go with constraint"),
        ({"max_tokens": 4096}, "exceed the context"),
    ],
)
def test_what_has_no_meaning_is_refused(trained, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        trained.client.generate(SORT, **options)


def test_the_same_bits_come_alone_batched_cached_and_resumed_at_any_token(llada):
    kinds = [{}, SEEDED, EDITING, SEEDED | EDITING, SEEDED | {"regex": "[a-f]{100}"}]
    requests = [
        {"prompt": [number + 40] * 33 + [9] * number, "max_tokens": 90, "logprobs": True, **kind}
        | ({} if "regex" in kind else {"ignore_eos": True})
        for number, kind in enumerate(kinds)
    ]
    alone = [llada.client.generate(**each, cache_salt="alone") for each in requests]
    wanted = [each.completions for each in alone]
    assert [each.completions for each in all_at_once(llada, requests)] == wanted

    cached = [llada.client.generate(**each, cache_salt="alone") for each in requests]
    assert [each.completions for each in cached] == wanted
    assert [each.usage.cached_tokens for each in cached] == [32] * len(requests)
    workers = [[each.diagnostics.worker_ids for each in answers] for answers in (alone, cached)]
    assert workers[0] == workers[1], "the tokenizer and the workers should name pages alike"

    for request, (whole,) in zip(requests, wanted, strict=True):
        for cut in (5, 64 - len(request["prompt"]), 70):
            (rest,) = llada.client.generate(**request, output_prefix=whole.token_ids[:cut]).completions
            assert (rest.token_ids, rest.logprobs) == (whole.token_ids[cut:], whole.logprobs[cut:])
    llada.wait_idle()


def test_a_call_that_begins_inside_a_block_is_held_to_its_schema(llada):
    client, chat = llada.client, [{"role": "user", "content": "Switch it."}]
    tools = [{"name": "switch", "parameters": {"properties": {"on": {"const": True}}, "required": ["on"]}}]
    (quote,) = client.tokenize('"')
    options = {"output_prefix": client.tokenize("<tool_call>[{"), "logit_bias": {quote: 100}, **SEEDED}
    options |= {"tools": tools, "max_tokens": 300, "logprobs": True}
    whole, streamed = client.generate(chat, **options), client.stream(chat, **options).result()
    assert whole.finish_reason == "tool_calls"
    assert all(json.loads(call.arguments) == {"on": True} for call in whole.tool_calls)
    assert streamed.token_ids == whole.token_ids
    assert streamed.completions[0].logprobs == whole.completions[0].logprobs

    editing = client.generate(chat, **options | EDITING | {"max_tokens": 20})
    assert editing.text == "<tool_call>[{" + '"' * 7
    llada.wait_idle()


@pytest.fixture
def single(llada):
    """With one worker serving."""
    llada.admin.drain("w2")
    yield llada
    llada.admin.configure(reset=True)
    llada.admin.drain("w2", undo=True)


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"regex": "[a-f]{30000}"}], ids=["free", "grammar"])
def test_a_preempted_stream_goes_on_with_the_same_bits(single, fields):
    options = {"seed": 1, "logprobs": True, **fields}
    single.admin.configure(max_running=1)
    stream = single.client.stream("a", **options)
    next(stream)
    for _ in range(3):
        single.client.generate("b", max_tokens=1, priority=1)
    answer = single.finish_endless(stream)
    assert answer.diagnostics.preemptions > 0
    (got,), (wanted,) = (
        answer.completions,
        single.client.generate("a", max_tokens=len(answer.token_ids), **options).completions,
    )
    assert (got.token_ids, got.logprobs) == (wanted.token_ids, wanted.logprobs)


def test_others_keep_decoding_while_a_2000_token_prompt_arrives(single):
    single.admin.configure(max_step_tokens=128)
    single.admin.pause()
    futures, order = [], []
    for prompt, count in (([6], 200), ([5] * 2000, 1)):
        futures.append(single.client.submit(prompt, max_tokens=count, ignore_eos=True, diffusion_threshold=0))
        futures[-1].add_done_callback(lambda future: order.append(future.result().usage.prompt_tokens))
        wait_until(lambda: single.status().queued_requests == len(futures))
    single.admin.resume()
    wait_until(lambda: len(order) == 2)
    assert order == [1, 2000]


def test_an_abort_in_mid_block_leaks_no_page_and_caches_no_open_block(llada):
    llada.wait_idle()
    llada.admin.flush_cache()
    made, stream = llada.tokens_made(), llada.start_endless()
    llada.admin.pause()
    made = llada.tokens_made() - made
    assert llada.client.abort(stream.request_id)
    assert stream.result().finish_reason == "aborted"
    llada.admin.resume()
    llada.wait_idle()
    cached = sum(each.kv_cached_tokens for each in llada.status().workers)
    assert cached in (1 + made - 32, 1 + made)  # The last whole block may still await its commit.


def test_a_stream_moves_off_a_dead_worker_with_the_same_bits(llada):
    stream = llada.start_endless()
    llada.workers[llada.busy_worker()].kill()
    llada.wait_ready(1)
    assert llada.check_undisturbed(stream).diagnostics.moves == 1
    llada.wait_idle()
