"""Small templates with the capabilities of the families that they are named for."""

import json
from functools import cache

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from shoal.tokenizer.chat.template import ChatTemplate
from shoal.v1 import inference_pb2 as pb
from tests.real_model import fetch_real_model

# Tagged calls, and reasoning that can be switched off and is dropped from old answers.
QWEN = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {% if loop.last and m.reasoning_content %}
<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content.split('</think>')[-1] if m.role == 'assistant' and not loop.last else m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}{{ note }}
{%- if add_generation_prompt %}<|im_start|>assistant {{ '<think></think>\\n' if enable_thinking is false }}
{%- endif %}"""

# As in Qwen3.5, a system message must come first.
QWEN_FIRST_SYSTEM = (
    "{%- for m in messages[1:] if m.role == 'system' %}{{ raise_exception('too late') }}{% endfor %}" + QWEN
)

# Tagged calls whose ids must have nine characters, as in Mistral's templates.
SHORT_IDS = """
{%- for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') %}
{{- raise_exception('bad id') if id | length != 9 else id }}{% endfor %}
{%- if m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 else m.tool_call_id }}
{%- endif %}{{ '[' + m.role + ']' + m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{- tools | tojson if tools and loop.first }}{% endfor %}"""

# Bare calls, one to a message, with no text beside them.
LLAMA = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {% if 'tool_calls' in m %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}
{%- else %}{{ m.content | trim }}{% endif %}<|im_end|>
{%- endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}"""

# The prompt opens the reasoning. System messages and tools vanish.
DEEPSEEK = """
{%- for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endfor %}
{{- '[assistant]<think>\\n' if add_generation_prompt }}"""

# User and assistant must take turns.
MISTRAL = """
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('turns must alternate') }}{% endif %}
{{- '[' + m.role + ']' + m.content }}{% endfor %}"""

# Every system message is hoisted to the top, as in DeepSeek-V3.
HOISTING = """
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"""

# The system message moves into the last user message, as in Mistral-Nemo. An empty answer is refused.
NEMO = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if system else 0:] %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('turns must alternate') }}{% endif %}
{%- if m.role == 'assistant' and not m.content %}{{ raise_exception('an answer is empty') }}{% endif %}
{{- '[' + m.role + ']' }}{{ system + '\n\n' if system and loop.last and m.role == 'user' }}{{ m.content }}
{%- endfor %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    pb.Tool(name="weather", description="Tells the weather", parameters=json.dumps(CITY)),
    pb.Tool(name="time"),
]


@cache
def tokenizer(template: str = "") -> PreTrainedTokenizerBase:
    """SmolLM2's, with its own template by default."""
    loaded = AutoTokenizer.from_pretrained(fetch_real_model())
    loaded.chat_template = template or loaded.chat_template
    if template in (QWEN, QWEN_FIRST_SYSTEM):
        loaded.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>"])
        loaded.add_tokens(["<think>", "</think>"], special_tokens=True)
    if template == LLAMA:
        loaded.add_tokens(["<|python_tag|>"], special_tokens=True)
    return loaded


@cache
def chat_template(template: str = "") -> ChatTemplate:
    return ChatTemplate(tokenizer(template))


def chat(*messages: pb.Message | str, **fields: object) -> pb.Chat:
    """A string is a message from the user."""
    listed = [pb.Message(role="user", content=m) if isinstance(m, str) else m for m in messages or ["Hi"]]
    return pb.Chat(messages=listed, **fields)
