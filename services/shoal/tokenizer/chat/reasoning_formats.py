"""The formats in which models set their reasoning apart from their answer."""

from dataclasses import dataclass

from shoal.common.call_syntax.markup import markers_in


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    start: str
    end: str
    label: str = ""  # what follows `start`, and is no part of the reasoning
    # The key of a message under which templates look for its reasoning. None: it goes before the content.
    message_key: str | None = "reasoning_content"

    @property
    def markers(self) -> frozenset[str]:
        return markers_in(self.start, self.end)


THINK = ReasoningFormat("think", "<think>", "</think>")
GEMMA_THOUGHT = ReasoningFormat("gemma4", "<|channel>", "<channel|>", label="thought\n")
MISTRAL_THINK = ReasoningFormat("mistral", "[THINK]", "[/THINK]", message_key=None)
# Reasoning is one of a reply's several messages, so `harmony.py` reads and constrains these replies.
CHANNELS = ReasoningFormat(
    "harmony", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", message_key="thinking"
)
