"""Which models may be a draft, and with which settings it is loaded."""

import json
import shutil

import pytest

from shoal.checkpoint.model_card import read_card
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.start_up import CheckedStart
from shoal.worker.engine.speculation.strategy import Speculation
from shoal.worker.engine.step import Sampling
from shoal.worker.engine.step_times import StepTimes
from shoal.worker.runner.draft_model import DraftModel
from tests.embedders import make_embedder
from tests.gguf_files import write_gguf
from tests.worker.engine.fake_draft import NoCosts
from tests.worker.models.serving import Worker


def draft_for(model, draft, **settings):
    settings = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512} | settings
    own = WorkerSettings(model=str(model), draft_model=str(draft), **settings)
    return DraftModel(own, model, read_card(model)), own


def serve(model, draft, **settings):
    """Returns a worker whose draft always runs."""
    found, own = draft_for(model, draft, **settings)
    found.proposer.costs = NoCosts()
    runner = CheckedStart(own).open_runner(model, False, found)
    runner.step_times = StepTimes.linear(1000)
    return Worker(runner, Speculation(3, found.proposer)), found.proposer.passes.runner


def test_what_cannot_be_a_draft_is_refused_with_the_reason(tiny_model, make_tiny_model, tmp_path):
    diffusion = make_tiny_model(tmp_path / "diffusion", family="sdar")
    shuffled = shutil.copytree(tiny_model, tmp_path / "shuffled")
    tokenizer = json.loads((shuffled / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token: 49_251 - number for token, number in vocabulary.items() if number >= 100}
    (shuffled / "tokenizer.json").write_text(json.dumps(tokenizer))
    refusals = [
        (tiny_model, shuffled, {}, "its vocabulary is not the served model's: 49,052 of 49,152 .* token 100"),
        (tiny_model, diffusion, {}, "must be an autoregressive model"),
        (tiny_model, make_embedder(tmp_path / "embedder"), {}, "must be an autoregressive model"),
        (diffusion, tiny_model, {}, "is a block-diffusion model"),
        (tiny_model, tiny_model, {"speculative_tokens": 0}, "--speculative-tokens 0 turns off"),
        (tiny_model, tmp_path / "missing", {}, "missing"),
    ]
    for model, draft, settings, reason in refusals:
        with pytest.raises(SetupError, match=f"^--draft-model {draft}: .*{reason}"):
            draft_for(model, draft, **settings)


def test_a_draft_is_rounded_like_the_served_model_unless_it_has_a_format_of_its_own(tiny_model, tmp_path):
    def weight_format(draft, **settings):
        return serve(tiny_model, draft, **settings)[1].weight_format

    gguf = write_gguf(tiny_model, tmp_path / "draft.gguf", "Q8_0")
    assert weight_format(tiny_model, quantize="int4") == "int4"
    assert weight_format(tiny_model, quantize="int4", draft_quantize="int8") == "int8"
    assert weight_format(gguf, quantize="int4") == "Q8_0"
    with pytest.raises(SetupError, match="quantized already, so leave out --draft-quantize"):
        draft_for(tiny_model, gguf, draft_quantize="int8")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("padding", [-256, 256])
def test_a_draft_may_differ_in_its_padding_its_context_and_its_family(
    make_tiny_model, tmp_path, padding, backend
):
    model = make_tiny_model(tmp_path / "model", vocab_size=49_152 + 256)
    sizes = {"vocab_size": 49_152 + 256 + padding, "max_position_embeddings": 20}
    worker, draft = serve(model, make_tiny_model(tmp_path / "draft", family="lfm2", **sizes), backend=backend)
    alone = Worker(CheckedStart(draft_for(model, model, backend=backend)[1]).open_runner(model, False))
    sampling = Sampling(1, seed=1, logit_bias=((49_400, 9),), repetition_penalty=1.1)
    tokens = []
    for each in (worker, alone):
        sequence = each.add([5, 49_300, 7], 30, sampling=sampling, stop_ids=(49_301,), min_tokens=30)
        each.run()
        tokens.append([token for token, _ in each.outputs[sequence]])
    assert tokens[0] == tokens[1]
    assert draft.context_length == 20


def test_a_drafts_cache_leaves_most_of_the_memory_to_the_served_model(tiny_model, monkeypatch):
    monkeypatch.setattr("shoal.worker.kernels.cpu.backend.free_host_memory", lambda: 200_000_000)
    worker, draft = serve(tiny_model, tiny_model, kv_cache_tokens=None, kv_cache_dtype="float32")
    assert draft.cache_tokens == pytest.approx(worker.cache.capacity_tokens / 4, rel=0.01)
