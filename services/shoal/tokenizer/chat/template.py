"""Turns a chat into a prompt with the model's own template, and describes the reply to expect."""

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from shoal.common.errors import RequestError, SetupError, invalid
from shoal.tokenizer.chat.conversation import CheckedConversation, Json, read_conversation, read_tool_policy
from shoal.tokenizer.chat.prompt.capabilities import EFFORTS, probe_capabilities
from shoal.tokenizer.chat.prompt.control_tokens import ControlTokens, is_reply_marker
from shoal.tokenizer.chat.prompt.layouts import layouts
from shoal.tokenizer.chat.prompt.omissions import OmissionCheck
from shoal.tokenizer.chat.prompt.tool_prompts import choose_tool_prompt
from shoal.tokenizer.chat.reasoning_formats import CHANNELS, THINK
from shoal.tokenizer.chat.recognition import recognise_reasoning
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.chat.tool_formats import HARMONY, HERMES, KIMI, LFM2, LLAMA, TOOL_FORMATS, ToolFormat
from shoal.tokenizer.text.windows import TokenLimit, WindowEncoder
from shoal.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEMPLATE_NAMES = {"self", "messages", "conversations", "raise_exception", "strftime_now", "namespace"}

_SAMPLE_ANSWER = "A sample answer."


@dataclass(frozen=True, slots=True)
class Rendered:
    prompt: str | Sequence[int]  # text is to be encoded without adding special tokens
    reply: ReplySpec


class ChatTemplate:
    """`tool_format` is the name of a format that overrides the template's own. Raises SetupError."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tool_format: str | None = None) -> None:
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
        control = {name for name in names if name in special or is_reply_marker(name) or name in self._source}
        self.reasoning = recognise_reasoning(self._source, names)
        chosen = self._chosen_format(tool_format)
        self.reasoning = CHANNELS if chosen is HARMONY else self.reasoning
        self._capabilities = probe_capabilities(self._apply, self._source, names, chosen)
        self.tool_format = chosen or self._capabilities.tool_format  # None if Shoal picks one for the model
        self._tool_prompt = choose_tool_prompt(self._capabilities, control, chosen)

        reasoning_markers = (self.reasoning or THINK).markers
        markers = reasoning_markers | self._tool_prompt.tool_format.markers | HERMES.markers | LLAMA.markers
        control |= names & markers
        self._control = ControlTokens(control, WindowEncoder(tokenizer.backend_tokenizer), reasoning_markers)
        ids = {token.content: number for number, token in added.items()}
        self._reply = ReplySpec(
            reasoning=self.reasoning,
            reasoning_lead=self._find_reasoning_lead(),
            special=special,
            tool_format=self._tool_prompt.tool_format,
            turn_end=self._find_turn_end({name: ids[name] for name in control - markers}),
            calls_end=special.get(self._tool_prompt.tool_format.stop),
        )
        # For text or token input whose constraint waits for the end of the reasoning.
        self.raw_reply = replace(
            self._reply, in_reasoning=bool(self.reasoning), turn_end=None, calls_end=None
        )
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

    def _chosen_format(self, name: str | None) -> ToolFormat | None:
        """Harmony's calls are messages among its channels, so the two come only together."""
        if self.reasoning is not CHANNELS:
            return TOOL_FORMATS[name] if name else None
        if name not in (None, HARMONY.name):
            raise SetupError(f"--tool-format {name}: this chat template has Harmony's channels; use harmony")
        return HARMONY

    def _render_whole(self, conversation: CheckedConversation, limit: TokenLimit) -> str:
        """A template may silently leave out part of a chat, so use the first layout that it keeps whole."""
        # Text that a template takes for reasoning is dropped in later turns, as the model was trained.
        omissions = OmissionCheck(conversation, may_drop_answers=self._capabilities.text_as_reasoning)
        refusals = []
        for layout in layouts(conversation, self._capabilities, self._tool_prompt):
            limit.check()
            try:
                omissions.check(self._apply(replace(layout.arrange(omissions.probe), continues=False)))
                return self._apply(layout.arrange(conversation))
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _apply(self, conversation: CheckedConversation) -> str:
        messages = [self._with_reasoning_placed(message) for message in conversation.messages]
        if "developer" not in self._source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        continued: bool | str = conversation.continues
        if _continues_reasoning(conversation):
            markers = self.reasoning or THINK
            continued = markers.message_key or True
            if markers.message_key is None:
                messages[-1]["content"] = messages[-1]["content"].removesuffix(markers.end)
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

    def _with_reasoning_placed(self, message: Json) -> Json:
        """Moves a message's reasoning to where this model's templates look for it."""
        if self.reasoning is None or "reasoning_content" not in message:
            return message
        message, markers = dict(message), self.reasoning
        thought = message.pop("reasoning_content")
        if markers.message_key is None:
            return message | {"content": f"{markers.start}{thought}{markers.end}{message['content']}"}
        return message | {markers.message_key: thought}

    def _reasoning(self, conversation: CheckedConversation, prompt: str) -> tuple[bool, bool]:
        """Whether the model is going to reason, and whether the prompt has already opened the reasoning."""
        if (markers := self.reasoning) is None:
            return False, False
        if conversation.continues:
            begun = conversation.messages[-1]["content"]
            is_unclosed = begun.rfind(markers.start) > begun.rfind(markers.end)
            opened = _continues_reasoning(conversation) or is_unclosed
            return opened, opened
        if markers is CHANNELS:
            return True, False
        ending = prompt[-100:].rstrip()
        if ending.endswith((markers.start + markers.label).rstrip()):
            return True, True
        # Knowing <think> is not enough: some models that never reason share a vocabulary with
        # ones that do, and a constraint that waited for their marker would never start.
        if "enable_thinking" in self._source:
            switched_on = markers is not THINK or conversation.variables.get("enable_thinking", True)
        else:  # The reasoning models of Kimi and LFM2 have no switch, and open their reasoning themselves.
            switched_on = markers is not THINK or (
                self.tool_format in (KIMI, LFM2) and THINK.end in self._source
            )
        return bool(switched_on) and not ending.endswith(markers.end), False

    def _find_reasoning_lead(self) -> str:
        """The whitespace between the prompt and the reasoning, which GLM writes itself."""
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": _SAMPLE_ANSWER, "reasoning_content": "!"}
        with suppress(RequestError):
            prompt = self._apply(CheckedConversation([question], [], {}, continues=False))
            reply = self._apply(CheckedConversation([question, answer], [], {}, continues=False))
            start = re.escape((self.reasoning or THINK).start)
            if found := re.match(rf"{re.escape(prompt)}(\s+){start}", reply):
                return found[1]
        return ""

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
