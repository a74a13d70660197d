"""What may come before the constrained text."""

import pytest

from shoal.common.errors import RequestError
from shoal.v1 import inference_pb2 as pb
from tests.worker.grammar.walking import OTHER_STOP, STOP, WIDTH, allowed_ids, position_after, schema

DIGITS = pb.Constraint(regex="[0-9]{2}")
OPTIONAL = {"reasoning_end": "</think>", "reasoning_start": "<think>"}


async def test_the_grammar_starts_after_the_skipped_tokens(smol):
    grammar, free = await smol.grammars.get(DIGITS), smol.encode("Let me see:")
    skip = {"skipped_tokens": len(free)}
    assert allowed_ids(grammar, free, **skip) == allowed_ids(grammar, [])
    assert allowed_ids(grammar, free + smol.encode("12"), **skip) == [OTHER_STOP, STOP]
    assert len(allowed_ids(grammar, free[:-1], **skip)) >= WIDTH  # Diffusion draws part of a block again.
    with pytest.raises(RequestError, match=f"at its token {len(free) + 1}"):
        position_after(grammar, free + smol.encode("1x"), **skip)


@pytest.mark.parametrize("walker", ["smol", "marked"])
async def test_optional_reasoning_is_free_only_if_the_output_opens_with_it(request, walker):
    walker = request.getfixturevalue(walker)
    for text in ("12", "<think>\nany words</think>12", "<think></think>12"):
        assert await walker.accepts(DIGITS, text, **OPTIONAL)
    for text in ("", "<think>12", "so</think>12", "1<think></think>2", "<th12", "</think>12", "<think>"):
        assert not await walker.accepts(DIGITS, text, **OPTIONAL)


async def test_a_marker_that_is_one_token_adds_only_that_token(marked):
    grammar = await marked.grammars.get(DIGITS)
    assert allowed_ids(grammar, [], **OPTIONAL) == allowed_ids(grammar, []) + marked.encode("<think>")


async def test_a_spelled_marker_and_the_grammar_may_begin_alike(smol):
    tag = pb.Constraint(regex="<t[a-z]>")
    grammar, tokens = await smol.grammars.get(tag), smol.encode("<think>hm</think>")
    for length, token in enumerate(tokens):
        assert token in allowed_ids(grammar, tokens[:length], **OPTIONAL)
    assert await smol.accepts(tag, "<th>", **OPTIONAL)
    assert STOP in allowed_ids(grammar, tokens + smol.encode("<td>"), **OPTIONAL)
    assert position_after(grammar, [], **OPTIONAL).forced() == []

    digits = await smol.grammars.get(DIGITS)
    after_bracket = allowed_ids(digits, smol.encode("<"), **OPTIONAL)
    assert {smol.decode([token]) for token in after_bracket} == {"t", "th", "thin", "think"}


async def test_looking_ahead_through_a_preamble_gives_the_true_masks(smol):
    grammar, tokens = await smol.grammars.get(DIGITS), smol.encode(" <think>a</think>12")
    preamble = OPTIONAL | {"leading_space": True}
    position = position_after(grammar, [], **preamble)
    first = position.allowed().tolist()
    assert [mask.tolist() for mask in position.allowed_ahead(tokens)] == [
        position_after(grammar, tokens[: end + 1], **preamble).allowed().tolist()
        for end in range(len(tokens))
    ]
    assert position.allowed().tolist() == first
    assert tokens[0] in allowed_ids(grammar, [], **preamble)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (schema({"type": "object"}), [" {}", "{}", ' {"a": 1}'], ["  {}", " []"]),
        (pb.Constraint(choices=pb.Choices(texts=["yes", "no"])), [" yes", "no"], [" maybe", " yes "]),
        (pb.Constraint(regex=" a"), ["  a"], [" a"]),
    ],
)
async def test_the_first_tokens_space_is_no_part_of_the_text(smol, constraint, good, bad):
    grammar = await smol.grammars.get(constraint)
    for text in good:
        assert smol.encode(text)[0] in allowed_ids(grammar, [], leading_space=True)
        assert await smol.accepts(constraint, text, leading_space=True)
    for text in bad:
        assert not await smol.accepts(constraint, text, leading_space=True)


async def test_exactly_the_spaced_tokens_that_fit_are_allowed_first(smol):
    grammar = await smol.grammars.get(pb.Constraint(regex="[a-f]{1,4}"))
    texts = grammar.vocabulary.tokens
    fitting = {
        token
        for token, text in enumerate(texts)
        if text.startswith(b" ") and len(text) <= 5 and set(text[1:]) <= set(b"abcdef")
    }
    assert set(allowed_ids(grammar, [], leading_space=True)) == fitting | set(allowed_ids(grammar, []))
