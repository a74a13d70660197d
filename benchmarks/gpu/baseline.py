"""Measures transformers on the same shape, in bfloat16, with as many requests as fit in one call."""

import time

from benchmarks.gpu.measurement import Setup, Speed, Speeds


def measure_generate(setup: Setup) -> Speeds:
    """A static batch."""
    import torch

    model = _random_model(setup)

    def tokens_made(prompts: list[list[int]], count: int) -> int:
        whole = model.generate(torch.tensor(prompts, device=setup.device), generation_config=_greedy(count))
        return whole.cpu()[:, len(prompts[0]) :].numel()

    for traffic in setup.traffic:
        most = _batch_size(traffic, setup.model.spare_tokens)
        tokens_made(setup.prompts(traffic, seed=1)[:most], 2)
        yield _time_one_call(tokens_made, traffic, setup.prompts(traffic)[:most])


def measure_generate_batch(setup: Setup) -> Speeds:
    """Continuous batching, whose paged cache holds twice the tokens."""
    from transformers import ContinuousBatchingConfig

    model = _random_model(setup)
    # Left to itself, it takes most of the memory, even a host's.
    sizes = {"num_blocks": 16, "max_batch_tokens": 256} if setup.device == "cpu" else {}
    batching = {"continuous_batching_config": ContinuousBatchingConfig(**sizes), "persistent_manager": True}

    def tokens_made(prompts: list[list[int]], count: int) -> int:
        answers = model.generate_batch(prompts, _greedy(count), max_new_tokens=count, **batching)
        return sum(len(each.generated_tokens) for each in answers.values())

    for traffic in setup.traffic:
        most = _batch_size(traffic, 2 * setup.model.spare_tokens)
        # It sizes itself for its first call, so that one must be as large as the timed one.
        model.destroy_cached_continuous_batching_manager()
        tokens_made(setup.prompts(traffic, seed=1)[:most], traffic.output_tokens)
        yield _time_one_call(tokens_made, traffic, setup.prompts(traffic)[:most])


def measure_encoding(setup: Setup) -> Speeds:
    """In input tokens/s. The texts are equally long, so transformers needs no padding either."""
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.device(setup.device):
        model = AutoModel.from_config(AutoConfig.from_pretrained(setup.folder), dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def embed(texts: list[list[int]]) -> None:
        model(torch.tensor(texts, device=setup.device)).last_hidden_state.mean(1).float().cpu()

    for traffic in setup.traffic:
        texts, most = setup.prompts(traffic), setup.model.spare_tokens // traffic.input_tokens
        embed(texts[:most])
        began = time.perf_counter()
        for at in range(0, len(texts), most):
            embed(texts[at : at + most])
        seconds = time.perf_counter() - began
        print(f"  {traffic.name}: {len(texts) / seconds:,.1f} texts/s, in batches of {len(texts[:most]):,}")
        yield Speed(sum(map(len, texts)) / seconds)


def _random_model(setup: Setup):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(setup.device):
        config = AutoConfig.from_pretrained(setup.folder, eos_token_id=None)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _greedy(count: int):
    from transformers import GenerationConfig

    return GenerationConfig(max_new_tokens=count, do_sample=False, pad_token_id=0)


def _batch_size(traffic, tokens: int) -> int:
    return traffic.concurrency or tokens // (traffic.input_tokens + traffic.output_tokens)


def _time_one_call(tokens_made, traffic, prompts: list[list[int]]) -> Speed:
    began = time.perf_counter()
    made = tokens_made(prompts, traffic.output_tokens)
    rate = made / (time.perf_counter() - began)
    if made != len(prompts) * traffic.output_tokens:
        raise RuntimeError(f"transformers made only {made:,} tokens for {len(prompts):,} requests")
    print(f"  {traffic.name}: {rate:,.1f} tokens/s, in one call with {len(prompts):,} request(s)")
    return Speed(rate)
