"""SmolLM2-135M-Instruct through all three services, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.real_model import REAL_MODEL

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about fish, with emoji.",
    "把“鱼群”翻译成英文。",
]


@pytest.fixture(scope="module")
def oracle(real_model):
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    return AutoTokenizer.from_pretrained(real_model), model


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_greedy_chat_has_the_tokens_text_and_logprobs_of_transformers(real_cluster, oracle, question):
    (tokenizer, model), chat = oracle, [{"role": "user", "content": question}]
    answer = real_cluster.client.generate(
        chat, max_tokens=24, temperature=0, logprobs=True, prompt_logprobs=True
    )
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
    made = ids[prompt["input_ids"].shape[1] :].tolist()
    assert list(answer.token_ids) == made
    assert answer.text == tokenizer.decode(made, skip_special_tokens=True)
    assert answer.finish_reason == ("stop" if made[-1] == tokenizer.eos_token_id else "length")
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    got = [*answer.prompt.logprobs, *answer.completions[0].logprobs]
    assert got == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_speculation_saves_passes_and_changes_no_bit_of_an_answer(real_cluster, start_cluster):
    plain = start_cluster(model=REAL_MODEL, worker={"speculative_tokens": 0}).client
    prompt = "The tide comes in, and the boats go out. " * 3
    for arguments in (
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1, "n": 2},
        {"temperature": 0.5, "seed": 2, "frequency_penalty": 0.05, "min_tokens": 20, "stop_token_ids": [30]},
        {"temperature": 0, "stop": "and the boats go"},
        {"temperature": 1, "seed": 3, "regex": "(The tide [a-z]{2,6} in, and the [a-z]{2,6} go out. ){2}"},
    ):
        on, off = (
            client.generate(prompt, max_tokens=32, logprobs=True, top_logprobs=2, **arguments)
            for client in (real_cluster.client, plain)
        )
        assert on.completions == off.completions
        assert on.usage.decode_passes < off.usage.decode_passes == off.usage.completion_tokens


def test_without_max_tokens_it_runs_to_the_models_end(real_cluster):
    answer = real_cluster.client.generate([{"role": "user", "content": QUESTIONS[0]}])
    assert ("Paris" in answer.text, answer.finish_reason) == (True, "stop")


def test_emoji_and_cjk_cut_at_every_length_stream_as_valid_text_that_joins_to_the_unary(real_cluster):
    client, prompt = real_cluster.client, "🐟魚🐠群" * 6
    futures = [client.submit(prompt, max_tokens=cut, temperature=0, logprobs=True) for cut in range(1, 13)]
    streams = [client.stream(prompt, max_tokens=cut, temperature=0, logprobs=True) for cut in range(1, 13)]
    for future, stream in zip(futures, streams, strict=True):
        pieces, whole = [each.text for each in stream], future.result()
        assert "".join(pieces) == whole.text == client.detokenize(whole.token_ids)
        assert "\ufffd" not in "".join(pieces[:-1])
        assert stream.result().completions == whole.completions
    assert whole.text.startswith("🐟")
    assert futures[0].result().text == "\ufffd"
