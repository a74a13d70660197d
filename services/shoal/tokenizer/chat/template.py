"""Turns a chat into a prompt with the model's own template, and describes the reply to expect."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from shoal.common.errors import RequestError, invalid
from shoal.tokenizer.chat.capabilities import EFFORTS, probe_capabilities
from shoal.tokenizer.chat.control_tokens import ControlTokens, is_markup
from shoal.tokenizer.chat.conversation import CheckedConversation, Json, read_conversation, read_tool_policy
from shoal.tokenizer.chat.layouts import layouts
from shoal.tokenizer.chat.reply import ReplySpec
from shoal.tokenizer.chat.tool_formats import END_THINK, MARKERS, THINK
from shoal.tokenizer.chat.tool_prompts import choose_tool_prompt
from shoal.tokenizer.text.windows import TokenLimit, WindowEncoder
from shoal.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEMPLATE_NAMES = {"self", "messages", "conversations", "raise_exception", "strftime_now", "namespace"}

_SAMPLE_ANSWER = "A sample answer."
_PLACEHOLDER = re.compile(r"shoalpart\d+x")


@dataclass(frozen=True, slots=True)
class Rendered:
    prompt: str | Sequence[int]  # text is to be encoded without adding special tokens
    reply: ReplySpec


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        self._source = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._reserved = {
            *_TEMPLATE_NAMES,
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
        }

        added = tokenizer.added_tokens_decoder
        special = {token.content: number for number, token in added.items() if token.special}
        names = {token.content for token in added.values() if not token.content.isspace()}
        control = {name for name in names if name in special or is_markup(name) or name in self._source}
        self._control = ControlTokens(control, WindowEncoder(tokenizer.backend_tokenizer))
        self._capabilities = probe_capabilities(self._apply)
        self._tool_prompt = choose_tool_prompt(self._capabilities, control)

        reasoning_end = END_THINK if END_THINK in names or THINK in self._source else ""
        ids = {token.content: number for number, token in added.items()}
        self._reply = ReplySpec(
            reasoning_end=reasoning_end,
            special=special,
            tool_format=self._tool_prompt.tool_format,
            turn_end=self._find_turn_end({name: ids[name] for name in control - set(MARKERS)}),
        )
        # For text or token input whose constraint waits for the end of the reasoning.
        self.raw_reply = replace(self._reply, in_reasoning=bool(reasoning_end), turn_end=None)
        # For other text or token input.
        self.plain_reply = ReplySpec(special=special)

    def render(self, chat: pb.Chat, limit: TokenLimit | None = None) -> Rendered:
        limit = limit or TokenLimit()
        if not self._source:
            raise invalid(
                "chat needs a chat template, and this model has none; send text or tokens instead,"
                " as `shoal generate --raw` does"
            )
        conversation = read_conversation(chat, self._capabilities.joiners)
        policy = read_tool_policy(chat, conversation.tools)
        # A deferred tool may be called, but is described in a message, so that the cached prefix stays valid.
        listed = [
            tool for tool, sent in zip(conversation.tools, chat.tools, strict=True) if not sent.deferred
        ]
        conversation = replace(conversation, tools=listed)
        if clashes := self._reserved & conversation.variables.keys():
            raise invalid(f"chat.template_arguments cannot set {min(clashes)!r}: the server sets it")
        if (effort := conversation.variables.get("reasoning_effort")) in EFFORTS:
            conversation.variables["reasoning_effort"] = self._capabilities.nearest_effort(effort)

        escaped, sentinel = self._control.insert_sentinels(conversation)
        prompt = self._render_whole(escaped, limit)
        reasons, in_reasoning = self._reasoning(conversation, prompt)
        reply = replace(self._reply, reasons=reasons, in_reasoning=in_reasoning).with_tools(policy)
        if sentinel and sentinel in prompt:
            return Rendered(self._control.encode(prompt, sentinel, limit), reply)
        return Rendered(prompt, reply)

    def _render_whole(self, conversation: CheckedConversation, limit: TokenLimit) -> str:
        """A template may silently leave out part of a chat, so use the first layout that it keeps whole."""
        probe, fields = _with_placeholders(conversation)
        refusals = []
        for layout in layouts(conversation, self._capabilities, self._tool_prompt):
            limit.check()
            try:
                self._check_nothing_omitted(layout.arrange(probe), fields)
                return self._apply(layout.arrange(conversation))
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _check_nothing_omitted(self, probe: CheckedConversation, fields: dict[str, str]) -> None:
        found = set(_PLACEHOLDER.findall(self._apply(replace(probe, continues=False))))
        for placeholder, field in fields.items():
            if placeholder not in found:
                raise invalid(f"the model's chat template would leave out {field}")

    def _apply(self, conversation: CheckedConversation) -> str:
        messages = conversation.messages
        if "developer" not in self._source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        continued = "reasoning_content" if _continues_reasoning(conversation) else conversation.continues
        try:
            prompt = self._tokenizer.apply_chat_template(
                messages,
                tools=[*conversation.tools] or None,
                add_generation_prompt=not conversation.continues,
                continue_final_message=continued,
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            # One of transformers' messages goes on to quote the whole prompt.
            reason = str(error).partition("Final message to continue")[0][:400]
            raise invalid(f"the model's chat template refused chat.messages: {reason}") from None
        return cast(str, prompt)

    def _reasoning(self, conversation: CheckedConversation, prompt: str) -> tuple[bool, bool]:
        """Whether the model is going to reason, and whether the prompt has already opened the reasoning."""
        if not self._reply.reasoning_end:
            return False, False
        if conversation.continues:
            begun = conversation.messages[-1]["content"]
            opened = _continues_reasoning(conversation) or begun.rfind(THINK) > begun.rfind(END_THINK)
            return opened, opened
        ending = prompt[-100:].rstrip()
        if ending.endswith(THINK):
            return True, True
        # Knowing the markers is not enough: some models that never reason share a vocabulary with
        # ones that do, and a constraint that waited for their marker would never start.
        switched_on = "enable_thinking" in self._source and conversation.variables.get(
            "enable_thinking", True
        )
        return bool(switched_on) and not ending.endswith(END_THINK), False

    def _find_turn_end(self, candidates: dict[str, int]) -> int | None:
        """The control token that the template writes after an answer, which the model has learnt to write."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAMPLE_ANSWER}]
        # Some templates end the last answer differently. In others, only the next turn ends an answer.
        for messages in (turns, [*turns, turns[0]]):
            with suppress(Exception):  # a template is a program, and can raise anything
                prompt = cast(str, self._tokenizer.apply_chat_template(messages, tokenize=False))
                if ending := prompt.partition(_SAMPLE_ANSWER)[2].lstrip():
                    return candidates.get(max(filter(ending.startswith, candidates), key=len, default=""))
        return None


def _continues_reasoning(conversation: CheckedConversation) -> bool:
    last = conversation.messages[-1]
    return conversation.continues and not last["content"] and "reasoning_content" in last


def _with_placeholders(conversation: CheckedConversation) -> tuple[CheckedConversation, dict[str, str]]:
    """A chat of the same shape with a unique placeholder for each part, and the field of each placeholder.

    Searching a prompt for the real text would not do: templates trim and escape it, and a short
    text is found by chance.
    """
    fields: dict[str, str] = {}

    def placeholder(field: str) -> str:
        text = f"shoalpart{len(fields)}x"
        fields[text] = field
        return text

    def renamed(item: Json, field: str) -> Json:
        return item | {"function": item["function"] | {"name": placeholder(field)}}

    messages = [dict(message) for message in conversation.messages]
    for index, message in enumerate(messages):
        field = f"chat.messages[{index}]"
        # A message that is continued may be empty even where the template refuses an empty answer.
        if message["content"] or (conversation.continues and message is messages[-1]):
            message["content"] = placeholder(f"{field} (role {message['role']})")
        if "tool_calls" in message:
            message["tool_calls"] = [renamed(call, f"{field}.tool_calls") for call in message["tool_calls"]]
    tools = [renamed(tool, f"chat.tools[{index}]") for index, tool in enumerate(conversation.tools)]
    return replace(conversation, messages=messages, tools=tools), fields
