"""The command, with a model that says what a test's script tells it to. All else in the cluster is real.

    from tests.scripted_model import MODEL_NAME, start_scripted, tool_call

    cluster, script = start_scripted(start_cluster, make_tiny_model, tmp_path, workers=2)
    script.answer(when="Oslo", text=tool_call("get_weather", city="Oslo"), thoughts="A tool knows.")
    script.answer(when="7 degrees", text="It is cold.", delay=0.05)

`start_scripted` takes `start_cluster` or `start_module_cluster`, and `Cluster`'s settings. The model is
served as `MODEL_NAME`, with a context of `CONTEXT` tokens and a template like Qwen3's, which thinks unless
`enable_thinking` is false.

`script.answer` adds a rule, and of the rules that match a prompt, the newest is used:

    when      is looked for in the prompt after the model's last answer, or in all of a prompt that has none
    text      is written, and then the turn ends. Join several `tool_call`s with a newline
    thoughts  come first, in <think>, unless the request has turned thinking off. The default is `THOUGHTS`.
              None leaves the block out
    delay     is the seconds that each token takes, so that a test can act in mid-stream

With no rule, the answer is `UNSCRIPTED`. `script.prompts()` lists the prompts that the model has seen, as
text, and again whenever a sequence is resumed: at another worker, or under a tool call's grammar.
`script.clear()` forgets rules and prompts, for a test that shares its cluster.

The script acts as a bias on each draw, which depends only on the prompt and the output so far. So an answer
goes on at another worker, and a grammar's mask wins. A grammar may change the whitespace. If it refuses
more than that, the model gives up its text, and closes the answer as soon as it can.
"""

import os
import time
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from tests.scripted_model import Script

# One place in the order of preference is worth more than any difference between the tiny model's logits.
_BIAS_STEP = 100.0
_LONGEST_TOKEN = 32  # in bytes; longer ones are not needed to spell any text


class Steering:
    def __init__(self, folder):
        from tokenizers import Tokenizer

        from shoal.checkpoint.tokenizer.token_bytes import byte_reader

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        to_bytes = byte_reader(tokenizer.decoder)
        self._bytes = {token: to_bytes(piece, False) for piece, token in tokenizer.get_vocab().items()}
        self._tokens = {spelling: token for token, spelling in self._bytes.items()}
        added = tokenizer.get_added_tokens_decoder().values()
        self._special = [token.content.encode() for token in added if token.special]
        self._script = Script(folder)
        self._replies = WeakKeyDictionary()  # by sequence, so that a long prompt is decoded once

    def steer(self, draw, sequence, output):
        """Returns the draw that follows the tokens `output`, biased towards the script."""
        if sequence not in self._replies:
            prompt = self._spell(sequence.request.prompt).decode(errors="replace")
            rule = self._script.take(prompt)
            self._replies[sequence] = rule.reply_to(prompt).encode(), rule.delay
        reply, delay = self._replies[sequence]
        time.sleep(delay)

        written = self._spell(output)
        rest = _unwritten(reply, written)
        closers = [b"<|im_end|>", *_closers(written)]
        wanted = dict.fromkeys([*self._starts(rest), *self._starts(rest.lstrip()), *closers])
        bias = [(self._tokens[each], _BIAS_STEP * rank) for rank, each in enumerate(reversed(wanted), 1)]
        return draw._replace(sampling=replace(draw.sampling, logit_bias=tuple(bias)))

    def _spell(self, tokens):
        return b"".join(self._bytes.get(token, b"") for token in tokens)

    def _starts(self, text):
        """The tokens with which `text` can begin, longest first. A mask may allow only a short one."""
        for special in self._special:  # A token such as ".<" would make the model spell it out as text.
            text = text[:1] + text[1:].partition(special)[0]
        starts = (text[:length] for length in range(min(len(text), _LONGEST_TOKEN), 0, -1))
        return [start for start in starts if start in self._tokens]


def _unwritten(reply, written):
    """What is left of `reply`. Nothing is, if `written` has strayed from it by more than whitespace."""
    at = 0
    for byte in written:
        character = bytes([byte])
        while reply[at : at + 1].isspace() and not character.isspace():
            at += 1
        if reply[at : at + 1] == character:
            at += 1
        elif not character.isspace():
            return b""
    return reply[at:]


def _closers(written):
    """For a model that may not end its turn yet. Left to its random weights, it would fill the context."""
    in_string = written.replace(b'\\"', b"").count(b'"') % 2
    thoughts = [] if b"</think>" in written else [b"</think>"]
    return [*([b'"'] if in_string else []), *thoughts, b"}", b"]", b"</tool_call>", b'"', b",", b"0"]


def plant():
    from shoal.worker.engine.decoding import NextToken

    steering, draws = Steering(Path(os.environ["SHOAL_MODEL"])), NextToken.draws

    def steered_draws(self, feed, masks):
        made = draws(self, feed, masks)
        sequence, scored = feed.sequence, len(feed.scored)  # The first draws only score the prompt.
        tokens = sequence.tokens[: feed.start] + feed.tokens  # These include speculation's guesses.
        return made[:scored] + [
            steering.steer(draw, sequence, tokens[len(sequence.request.prompt) : draw.position])
            for draw in made[scored:]
        ]

    NextToken.draws = steered_draws


if __name__ == "__main__":
    from shoal.cli.main import main
    from shoal.worker import main as worker

    prepare = worker.prepare_process
    worker.prepare_process = lambda settings: (prepare(settings), plant())
    main()
