"""Decides which tokens end a completion, and which service watches for them."""

from typing import NamedTuple

from shoal.tokenizer.chat.reply import ReplyForm
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb


class StopTokens(NamedTuple):
    """Each maps a token's id to the stop string that it stands for, or to ""."""

    anywhere: dict[int, str]  # The worker ends the sequence at these.
    in_free_text: dict[int, str]  # The tokenizer does at these, since only it knows where a call begins.
    turn_end: int | None  # the one of `anywhere` that comes from the chat template alone


def stop_tokens(
    stopping: pb.Stopping, reply: ReplyForm, vocabulary: Vocabulary, hidden: frozenset[int]
) -> StopTokens:
    eos_ids = vocabulary.card.eos_ids
    # Checkpoints often leave a turn's end out of eos_token_id. A grammar may need that token as text, though.
    usable = reply.constraint is None or reply.turn_end in hidden
    turn_end = reply.turn_end if usable and reply.turn_end not in eos_ids else None
    ends = () if stopping.ignore_eos else eos_ids if turn_end is None else (*eos_ids, turn_end)
    stops = dict.fromkeys([*stopping.token_ids, *ends], "")
    # A control token has no text in which its spelling could be found.
    stops |= {vocabulary.special[each]: each for each in stopping.strings if each in vocabulary.special}
    # min_tokens works by banning the stop tokens, which only the worker can do.
    if stopping.min_tokens or (reply.constraint is None and not reply.choice.parameters):
        return StopTokens(stops, {}, turn_end)
    anywhere = {token: string for token, string in stops.items() if token in ends}
    in_free_text = stops.keys() - anywhere if reply.may_end_in_free_text else ()
    return StopTokens(anywhere, {token: stops[token] for token in in_free_text}, turn_end)
