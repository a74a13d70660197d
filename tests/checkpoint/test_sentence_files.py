"""What sentence-transformers' files and an encoder's config make of a model, and what is refused."""

import json

import pytest

from shoal.checkpoint.model_card import PoolingCard, read_card
from shoal.checkpoint.model_config import read_spec
from shoal.common.errors import SetupError
from tests.embedders import make_embedder, make_reranker, write_json

POOLING, INPUTS, MODEL = (
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def change(path, fields):
    write_json(path, json.loads(path.read_text()) | fields if isinstance(fields, dict) else fields)


def modules(*kinds, package="sentence_transformers.models"):
    return [{"type": f"{package}.{kind}", "path": f"{at}_{kind}" * bool(at)} for at, kind in enumerate(kinds)]


def test_the_card_has_what_the_files_say_however_windows_saved_them(tmp_path):
    prompts = {"query": "requête : ", "document": None}
    make_embedder(
        tmp_path, prompts=prompts, default_prompt_name="query", include_prompt=False, max_seq_length=77
    )
    change(tmp_path / INPUTS, {"do_lower_case": True})
    for name in ("modules.json", POOLING, INPUTS, MODEL):
        (tmp_path / name).write_text((tmp_path / name).read_text(), "utf-8-sig", newline="\r\n")
    card = read_card(tmp_path)
    assert card.context_length == 77
    assert card.pooling == PoolingCard(
        is_reranker=False,
        dimensions=64,
        normalises=True,
        lower_case=True,
        prompts=prompts | {"document": ""},
        default_prompt_name="query",
        pools_prompt=False,
    )


@pytest.mark.parametrize(
    ("max_seq_length", "model_max_length", "limit"),
    [(None, 1e30, 128), (None, 50, 50), (60, 50, 60), (130, 50, 128)],
)
def test_the_input_limit_never_exceeds_robertas_usable_positions(
    tmp_path, max_seq_length, model_max_length, limit
):
    make_embedder(tmp_path, "xlm-roberta", max_seq_length=max_seq_length)
    change(tmp_path / "tokenizer_config.json", {"model_max_length": model_max_length})
    assert read_card(tmp_path).context_length == limit


def test_a_decoder_without_a_pooling_module_generates_as_it_would_without_the_files(tmp_path):
    embedder = read_spec(make_embedder(tmp_path, "qwen3"))
    write_json(tmp_path / "modules.json", modules("Transformer", "LogitScore"))
    scorer = read_spec(tmp_path)
    (tmp_path / "modules.json").unlink()
    assert scorer.pooling is None
    assert scorer.identity == read_spec(tmp_path).identity != embedder.identity


@pytest.mark.parametrize(
    ("file", "fields", "reason"),
    [
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "the module Dense is not supported"),
        ("modules.json", modules("Transformer", "Pooling", package="own"), "module own.Transformer is not"),
        ("modules.json", modules("Transformer", "Normalize", "Pooling"), "must be in the order"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "the name of a subfolder"),
        ("modules.json", [], "must list modules"),
        (POOLING, {"pooling_mode_cls_token": True}, r"several pooling modes at once \(cls, mean\)"),
        (POOLING, {"pooling_mode": "weightedmean"}, "'weightedmean' is not supported"),
        (POOLING, [], "must hold a JSON object"),
        (INPUTS, {"max_seq_length": -1}, "max_seq_length must be a positive"),
        (INPUTS, {"query_length": 32}, "query_length is not supported"),
        (INPUTS, {"transformer_task": "fill-mask"}, "'fill-mask' is not supported"),
        (INPUTS, {"modality_config": {"message": {}}}, "chat template"),
        (INPUTS, {"tokenizer_args": {"add_eos_token": True}}, "option add_eos_token is not"),
        (MODEL, {"model_type": "SparseEncoder"}, "'SparseEncoder' is not supported"),
        (MODEL, {"truncate_dim": 32}, "truncate_dim is not supported"),
        (MODEL, {"default_prompt_name": "query"}, "'query' is not one of the prompts"),
        (MODEL, {"prompts": {"query": 3}}, "must be a string"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key' is not supported"),
        ("config.json", {"is_decoder": True}, "is_decoder is not supported"),
        ("config.json", {"hidden_act": "relu"}, "'relu' is not supported"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
    ],
)
def test_an_embedder_that_would_answer_otherwise_is_refused_by_name(tmp_path, file, fields, reason):
    change(make_embedder(tmp_path) / file, fields)
    with pytest.raises(SetupError, match=f"{file}.*{reason}"):
        read_card(tmp_path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"id2label": {"0": "no", "1": "yes", "2": "maybe"}}, "a classifier with 3 labels"),
        ({"id2label": None}, "a classifier with 2 labels"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, "activation torch.nn.Tanh is not"),
    ],
)
def test_a_classifier_that_is_no_plain_reranker_is_refused_by_name(tmp_path, fields, reason):
    change(make_reranker(tmp_path) / "config.json", fields)
    with pytest.raises(SetupError, match=reason):
        read_card(tmp_path)
