"""From tokens to text: the decoder, stop strings, and the defaults that a plan fills in."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from shoal.common.errors import RequestError, SetupError
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.requests.completion import CompletionState, WeightsId
from shoal.tokenizer.requests.encoder import Encoder
from shoal.tokenizer.requests.validation import make_plan
from shoal.tokenizer.text.stop_strings import StopStrings
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Output
from tests.models.test_config import SMALLEST

LENGTH, STOP = pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_STOP


@pytest.fixture(scope="module")
def vocabulary(real_model):
    return Vocabulary(real_model)


def ids_of(vocabulary, text):
    return vocabulary.backend.encode(text, add_special_tokens=False).ids


def chunks_of(vocabulary, ids, takes=lambda: True, **fields):
    """Feeds the tokens as a worker would, the last with LENGTH, and takes a chunk whenever `takes()`."""
    plan = make_plan(pb.GenerateRequest(text="x", **fields), [1], ReplySpec(), vocabulary)
    completion, chunks = CompletionState(0, plan, vocabulary.pieces), []
    for number, token in enumerate(ids, 1):
        reason = STOP if token in plan.stop_ids else LENGTH if number == len(ids) else 0
        completion.add(Output(tokens=[token], finish_reason=reason), WeightsId("v", "f"))
        if completion.finish_reason or takes():
            chunks.append(completion.take())
        if completion.finish_reason:
            return chunks
    raise AssertionError


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_emoji_and_cjk_cut_anywhere_stream_as_they_decode(vocabulary):
    ids = ids_of(vocabulary, "🐟 魚の群れ 👩‍👩‍👧 é")
    assert len(ids) > 12
    for cut in range(1, len(ids) + 1):
        chunks = chunks_of(vocabulary, ids[:cut])
        assert text_of(chunks) == vocabulary.backend.decode(ids[:cut])
        assert "\ufffd" not in text_of(chunks[:-1])


@pytest.mark.parametrize("seed", range(40))
def test_any_tokens_taken_at_any_times_give_the_tokenizers_own_text(vocabulary, seed):
    chance = random.Random(seed)
    ids = [chance.randrange(3, chance.choice([300, 49152])) for _ in range(60)]
    chunks = chunks_of(vocabulary, ids, lambda: chance.random() < 0.4)
    assert text_of(chunks) == vocabulary.backend.decode(ids)
    assert [token for chunk in chunks for token in chunk.token_ids] == ids
    assert [len(chunk.weights) for chunk in chunks] == [1] + [0] * (len(chunks) - 1)


def test_a_lone_continuation_byte_streams_as_it_comes(vocabulary):
    chunks = chunks_of(vocabulary, [vocabulary.pieces.index(b"\x80")] * 500)
    assert [chunk.text for chunk in chunks] == ["\ufffd"] * 500


@pytest.mark.parametrize(
    ("stop", "text", "tokens", "matched"),
    [
        ("ck bro", "The qui", 3, True),
        ("uic", "The q", 2, True),
        ("fox!", "The quick brown fox", 4, False),
        ("The", "", 1, True),
    ],
)
def test_a_stop_string_cuts_text_and_tokens_exactly(vocabulary, stop, text, tokens, matched):
    chunks = chunks_of(vocabulary, ids_of(vocabulary, "The quick brown fox"), stopping={"strings": [stop]})
    assert (text_of(chunks), len(chunks)) == (text, tokens)
    assert (chunks[-1].finish_reason, chunks[-1].matched_stop) == ((STOP, stop) if matched else (LENGTH, ""))


@pytest.mark.parametrize("seed", range(200))
def test_stop_strings_hold_back_no_more_and_no_less_than_they_must(seed):
    chance = random.Random(seed)

    def word(longest):
        return "".join(chance.choices("abc", k=chance.randint(1, longest)))

    strings = sorted(word(3) + word(4) for _ in range(chance.randint(1, 3)))
    stops, seen, sent = StopStrings(strings), "", ""
    for _ in range(30):
        seen += (piece := word(3))
        sent += stops.feed(piece)
        if found := [seen.find(each) for each in strings if each in seen]:
            assert sent == seen[: min(found)]
            assert seen.startswith(stops.matched, len(sent))
            assert stops.matched in strings
            return
        cuts = range(len(seen) + 1)
        assert (
            sent == seen[: next(cut for cut in cuts if any(each.startswith(seen[cut:]) for each in strings))]
        )
    assert sent + stops.flush() == seen


def test_min_tokens_holds_off_stop_strings(vocabulary):
    stopping = {"strings": [" a"], "min_tokens": 2}
    assert text_of(chunks_of(vocabulary, ids_of(vocabulary, " a a b a b"), stopping=stopping)) == " a a b"


def test_control_and_stop_tokens_have_no_text_and_a_control_token_can_be_a_stop_string(vocabulary):
    ids = ids_of(vocabulary, "a<|im_start|>b c")
    assert text_of(chunks_of(vocabulary, ids, stopping={"token_ids": ids[-1:]})) == "ab"
    chunks = chunks_of(vocabulary, ids, stopping={"strings": ["<|im_start|>"]})
    assert (text_of(chunks), chunks[-1].matched_stop) == ("a", "<|im_start|>")


def test_an_output_prefix_goes_on_inside_a_character_or_a_stop_string(vocabulary):
    ids, stopping = ids_of(vocabulary, "魚🐟 one two three four"), {"strings": ["two three"]}
    whole = chunks_of(vocabulary, ids, stopping=stopping)
    for cut in range(1, len(whole)):
        rest = chunks_of(vocabulary, ids[cut:], stopping=stopping, output_prefix=ids[:cut])
        assert text_of(whole[:cut] + rest) == "魚🐟 one "
        assert rest[0].weights[0].first_token == cut
    with pytest.raises(RequestError, match="output_prefix holds a stop string"):
        chunks_of(vocabulary, [5], stopping=stopping, output_prefix=ids)


def write_sentencepiece_model(folder, decoder=None, generation=None):
    names = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        "▁Hello",
        "▁world",
        "▁[",
        "]",
        *(f"<0x{n:02X}>" for n in range(256)),
    ]
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoder or decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for each in messages %}[ {{ each.content }}]{% endfor %}"
    files = {
        "config.json": SMALLEST | {"vocab_size": 300, "max_position_embeddings": 64},
        "generation_config.json": generation or {},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return Vocabulary(folder)


async def test_with_sentencepiece_leading_spaces_survive_and_bos_appears_once(tmp_path):
    vocabulary = write_sentencepiece_model(tmp_path)
    assert text_of(chunks_of(vocabulary, [*ids_of(vocabulary, "Hello world 魚"), 299])) == " Hello world 魚"

    encoder = Encoder(vocabulary, ChatTemplate(vocabulary.tokenizer), Background(), lambda: None)
    requests = [
        pb.TokenizeRequest(chat={"messages": [{"role": "user", "content": "Hello"}]}),
        pb.TokenizeRequest(text="Hello"),
        pb.TokenizeRequest(text="Hello", add_special_tokens=False),
    ]
    assert [(await encoder.encode(each, None)).ids for each in requests] == [[1, 6, 4, 7], [1, 4], [4]]


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace()], ids=["strip", "metaspace"])
def test_with_sentencepiece_only_a_new_message_loses_its_leading_space(tmp_path, vocabulary, decoder):
    def text_and_flag(vocabulary, text, **chat):
        plan = make_plan(pb.GenerateRequest(chat=chat), [1], ReplySpec(), vocabulary)
        completion = CompletionState(0, plan, vocabulary.pieces)
        completion.add(Output(tokens=ids_of(vocabulary, text), finish_reason=LENGTH), WeightsId("v", "f"))
        return completion.take().text, plan.task.leading_space

    pieces = write_sentencepiece_model(tmp_path, decoder)
    assert text_and_flag(pieces, "Hello world") == ("Hello world", True)
    assert text_and_flag(pieces, "Hello world", continue_final_message=True) == (" Hello world", False)
    assert text_and_flag(vocabulary, " Hello world") == (" Hello world", False)


def test_an_empty_stop_string_has_no_effect(vocabulary):
    chunks = chunks_of(vocabulary, ids_of(vocabulary, "a b c"), stopping={"strings": ["", "c"]})
    assert text_of(chunks) == "a b "


def test_a_tokenizer_whose_text_cannot_be_streamed_is_refused(tmp_path):
    with pytest.raises(SetupError, match="WordPiece"):
        write_sentencepiece_model(tmp_path, decoders.WordPiece())


@pytest.mark.parametrize(
    ("generation", "fields", "filled"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, (0.6, 20, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"sampling": {"top_k": 0}}, (0.6, 0, 1)),
        ({"do_sample": True, "top_k": 20, "top_p": 0.5}, {"sampling": {"temperature": 2}}, (2, 0, 1)),
        ({"do_sample": False, "temperature": 0.6}, {}, (0, 0, 1)),
        ({}, {}, (0, 0, 1)),
        ({}, {"sampling": {"top_p": 0.5}}, (1, 0, 0.5)),
        ({}, {"n": 2}, (1, 0, 1)),
        ({}, {"sampling": {"temperature": 2, "top_p": 0}}, (0, 0, 1)),
    ],
)
def test_the_models_defaults_apply_until_temperature_is_set(tmp_path, generation, fields, filled):
    vocabulary = write_sentencepiece_model(tmp_path, generation=generation)
    sampling = make_plan(pb.GenerateRequest(text="x", **fields), [1], ReplySpec(), vocabulary).task.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == filled


def test_the_tokens_that_a_model_suppresses_are_barred_unless_the_request_biases_them(tmp_path):
    vocabulary = write_sentencepiece_model(tmp_path, generation={"suppress_tokens": [4, 5, 300]})
    request = pb.GenerateRequest(text="x", sampling={"temperature": 1, "logit_bias": {5: 0, 6: 2}})
    sampling = make_plan(request, [1], ReplySpec(), vocabulary).task.sampling
    assert dict(sampling.logit_bias) == {4: -1e6, 5: 0, 6: 2}
    with pytest.raises(SetupError, match="suppress_tokens, which must be a list of token ids"):
        write_sentencepiece_model(tmp_path, generation={"suppress_tokens": ["<audio>"]})
