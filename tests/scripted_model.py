"""A test's side of the scripted model: its folder and its rules. `scripted_worker.py` shows their use."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizers import Tokenizer

MODEL_NAME = "scripted"
CONTEXT = 65_536
THOUGHTS = "Let me see."
UNSCRIPTED = "No rule of the script matches."

_ASSISTANT, _TURN_END = "<|im_start|>assistant\n", "<|im_end|>"
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def start_scripted(start_cluster, make_tiny_model, folder, workers=1, special_tokens=(), **settings):
    """Returns a ready cluster and its script. `settings` are `Cluster`'s, and `folder` gets the model."""
    write_model(make_tiny_model, folder, special_tokens)
    settings["worker"] = {"module": "tests.scripted_worker"} | settings.get("worker", {})
    settings["env"] = {"SHOAL_SERVED_MODEL_NAME": MODEL_NAME} | settings.get("env", {})
    return start_cluster(workers, folder, **settings), Script(folder)


def write_model(make_tiny_model, folder, special_tokens=()):
    """The tiny model, with a chat template and marker tokens like Qwen3's, and further special tokens."""
    # The weights decide nothing. One layer with one head keeps an agent's long prompt quick.
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    make_tiny_model(folder, vocab_size=49_216, max_position_embeddings=CONTEXT, **sizes)

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_MARKERS)
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))

    config = json.loads((folder / "tokenizer_config.json").read_text())
    for marker in (*_MARKERS, *special_tokens):
        token = {"content": marker, "special": marker in special_tokens}
        config["added_tokens_decoder"][tokenizer.token_to_id(marker)] = token
    config["chat_template"] = Path(__file__).with_name("scripted_template.jinja").read_text()
    config["model_max_length"] = CONTEXT
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def tool_call(name, /, **arguments):
    """The text with which the model calls a tool."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass(frozen=True)
class Rule:
    when: str
    text: str
    thoughts: str | None = THOUGHTS
    delay: float = 0.0

    def reply_to(self, prompt):
        # With thinking off, the template has already written an empty block of thoughts.
        if self.thoughts is None or not prompt.endswith(_ASSISTANT):
            return self.text
        return f"<think>\n{self.thoughts}\n</think>\n\n{self.text}"


class Script:
    """It lives in two files in the model's folder, so a test and all of its workers share it."""

    def __init__(self, folder):
        self._rules, self._prompts = folder / "rules.jsonl", folder / "prompts.jsonl"

    def answer(self, when, text, *, thoughts=THOUGHTS, delay=0.0):
        _append(self._rules, asdict(Rule(when, text, thoughts, delay)))

    def clear(self):
        self._rules.unlink(missing_ok=True)
        self._prompts.unlink(missing_ok=True)

    def prompts(self):
        """The prompt of each sequence that a worker has begun or resumed, oldest first."""
        return _read(self._prompts)

    def take(self, prompt):
        """For the worker: records the prompt, and returns the rule that answers it."""
        _append(self._prompts, prompt)
        unanswered = _since_last_answer(prompt)
        rules = [Rule("", UNSCRIPTED), *(Rule(**each) for each in _read(self._rules))]
        return next(rule for rule in reversed(rules) if rule.when in unanswered)


def _since_last_answer(prompt):
    if prompt.count(_ASSISTANT) < 2:  # The last one opens the answer that is asked for.
        return prompt
    last_answer = prompt.rindex(_ASSISTANT, 0, prompt.rindex(_ASSISTANT))
    return prompt[last_answer:].partition(_TURN_END)[2]


def _append(path, value):
    with path.open("ab", buffering=0) as file:  # One write, so that two workers' lines do not mix.
        file.write(json.dumps(value).encode() + b"\n")


def _read(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # A line without its end is not whole.
    return [json.loads(line) for line in lines]
