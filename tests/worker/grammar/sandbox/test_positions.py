import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.sandbox.positions import Position
from tests.real_model import fetch_real_model
from tests.worker.grammar.walking import (
    OTHER_STOP,
    STOP,
    WIDTH,
    Walker,
    allowed_ids,
    position_after,
    schema,
)

PERSON = schema({"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"})
DIGITS = pb.Constraint(regex="[0-9]{2}")


async def test_a_finished_grammar_allows_the_stop_tokens_alone(smol):
    grammar = await smol.grammars.get(DIGITS)
    assert Position(grammar).allowed().shape == (-(-WIDTH // 32),)
    assert [smol.decode([token]) for token in allowed_ids(grammar, smol.encode("1"))] == list("0123456789")
    assert allowed_ids(grammar, smol.encode("12")) == [OTHER_STOP, STOP]


async def test_a_resumed_sequence_gets_the_masks_that_it_would_have_had(smol):
    grammar = await smol.grammars.get(PERSON)
    for output in await smol.outputs(PERSON, count=2):
        stepwise = Position(grammar)
        for length in range(len(output) + 1):
            assert (stepwise.allowed() == position_after(grammar, output[:length]).allowed()).all()
            stepwise.advance(output[length : length + 1])


async def test_looking_ahead_gives_the_true_masks_and_moves_nothing(smol):
    grammar, (wrong,) = await smol.grammars.get(PERSON), smol.encode("<|im_start|>")
    for output in await smol.outputs(PERSON, count=2):
        position = Position(grammar)
        masks = [position_after(grammar, output[:end]).allowed().tolist() for end in range(len(output) + 1)]
        for length in range(len(output) - 2):
            position.forced()
            assert position.allowed().tolist() == masks[length]
            ahead = position.allowed_ahead([*output[length : length + 2], wrong, output[0]])
            position.advance([output[length]])
            assert [mask.tolist() for mask in ahead] == masks[length + 1 : length + 3]


async def test_text_is_forced_where_there_is_no_choice_and_never_in_reasoning(smol):
    grammar = await smol.grammars.get(pb.Constraint(regex="[ab] is the answer [0-9]"))
    assert Position(grammar).forced() == []
    assert smol.decode(position_after(grammar, smol.encode("a")).forced()).rstrip() == " is the answer"
    assert position_after(grammar, smol.encode("a"), "</think>").forced() == []


@pytest.mark.parametrize("prefix", ["1x", "123", "1<|im_end|>"])
async def test_a_prefix_that_breaks_the_grammar_is_the_callers_fault(smol, prefix):
    with pytest.raises(RequestError, match="output_prefix") as refusal:
        position_after(await smol.grammars.get(DIGITS), smol.encode(prefix))
    assert refusal.value.code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("grammar", ["start: /[ab]/ /[^\\s\\S]/", 'start: /[ab]/ <|im_end|> "c"'])
async def test_a_grammar_that_cannot_go_on_fails_instead_of_stopping(smol, grammar):
    compiled = await smol.grammars.get(pb.Constraint(ebnf=grammar))
    with pytest.raises(RequestError, match="no token of this model") as failure:
        allowed_ids(compiled, smol.encode("a"))
    assert failure.value.code == Code.INTERNAL
    assert smol.encode("b")[0] in allowed_ids(compiled, [])


async def test_a_grammar_may_end_with_a_stop_token(smol):
    grammar = await smol.grammars.get(pb.Constraint(ebnf='start: "a" <|im_end|>'))
    assert allowed_ids(grammar, smol.encode("a")) == [STOP]


@pytest.mark.parametrize("grammar", ["start: /(?s:.+)/", 'start: A\nA: ~"" & ~"x"'])
async def test_free_text_admits_shown_tokens_but_not_hidden_ones(marked, grammar):
    allowed = set(allowed_ids(await marked.grammars.get(pb.Constraint(ebnf=grammar)), []))
    assert allowed.issuperset(marked.encode("<tool_call>"))
    assert allowed.isdisjoint([*marked.encode("<|im_start|><think><|im_end|>"), WIDTH - 1])


@pytest.mark.parametrize("walker", ["smol", "marked"])
async def test_reasoning_is_free_and_may_not_stop(request, walker):
    walker = request.getfixturevalue(walker)
    assert await walker.accepts(DIGITS, "<think>any </thin words\n</think>12", "</think>")
    for text in ("12", "<think>12", "</think>", "</think>\n12", "</think>1</think>12"):
        assert not await walker.accepts(DIGITS, text, "</think>")
    assert len(allowed_ids(await walker.grammars.get(DIGITS), [], "</think>")) > 49_000


async def test_no_token_runs_past_a_spelled_marker(smol):
    grammar = await smol.grammars.get(DIGITS)
    begun, (overrun,), (exact,) = smol.encode("</think"), smol.encode("><"), smol.encode(">")
    allowed = allowed_ids(grammar, begun, "</think>")
    assert exact in allowed
    assert overrun not in allowed
    assert smol.encode("<|im_start|>")[0] not in allowed
    assert overrun in allowed_ids(grammar, smol.encode("think"), "</think>")
    with pytest.raises(RequestError, match="output_prefix"):
        position_after(grammar, [*begun, overrun], "</think>")


async def test_forced_text_is_exact_with_a_sentencepiece_tokenizer(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "unk_token": "<unk>"}))
    walker = Walker(tmp_path, len(pieces), [2])

    for text in ("ab a魚", " ab", "cafe\u0301 ab", "a" * 510 + "魚b"):
        assert await walker.texts(pb.Constraint(choices=pb.Choices(texts=[text])), count=1) == [text]
    assert min(allowed_ids(await walker.grammars.get(pb.Constraint(regex=".+")), [])) == 3


async def test_added_tokens_are_those_that_transformers_would_show(tmp_path):
    tokenizer = Tokenizer.from_file(str(fetch_real_model() / "tokenizer.json"))
    tokenizer.add_tokens(["<listed>", "<special>", "<unlisted>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    listed = {49152: {"content": "<listed>"}, 49153: {"content": "<special>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    grammar = await Walker(tmp_path).grammars.get(pb.Constraint(regex=".+"))
    assert [token for token in allowed_ids(grammar, []) if token >= 49152] == [49152]
