"""Which tokens end a completion, and which service watches for them."""

from typing import NamedTuple

from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb


class StopTokens(NamedTuple):
    """The dicts map a token's id to the stop string that the token spells, or to "" for none."""

    anywhere: dict[int, str]  # The worker ends the sequence at these tokens.
    in_free_text: dict[int, str]  # The tokenizer watches for these, since only it knows where a call begins.
    turn_end: int | None  # the token in `anywhere` that only the chat template makes a stop token


def choose_stop_tokens(
    stopping: pb.Stopping, reply: ReplySpec, vocabulary: Vocabulary, hidden: frozenset[int]
) -> StopTokens:
    """`hidden` are the tokens that add nothing to the text."""
    eos_ids = vocabulary.card.eos_ids
    # Checkpoints often leave a turn's end out of eos_token_id. A grammar may need that token as text, though.
    usable = reply.constraint is None or reply.turn_end in hidden
    turn_end = reply.turn_end if usable and reply.turn_end not in eos_ids else None
    of_template = [token for token in (turn_end, reply.calls_end) if token is not None]
    ends = () if stopping.ignore_eos else (*eos_ids, *of_template)
    stops = dict.fromkeys([*stopping.token_ids, *ends], "")
    # A control token decodes to no text, so a stop string that spells one is matched by its id.
    stops |= {vocabulary.special[each]: each for each in stopping.strings if each in vocabulary.special}
    # min_tokens works by banning the stop tokens, which only the worker can do.
    if stopping.min_tokens or (reply.constraint is None and not reply.policy.schemas):
        return StopTokens(stops, {}, turn_end)
    anywhere = {token: string for token, string in stops.items() if token in ends}
    in_free_text = stops.keys() - anywhere if reply.may_end_in_free_text else ()
    return StopTokens(anywhere, {token: stops[token] for token in in_free_text}, turn_end)
