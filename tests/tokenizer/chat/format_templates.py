"""A small template for each tool format, and a vocabulary of bytes to go with it."""

from functools import cache

from transformers import AutoTokenizer

from scripts.check_chat_template import TemplateCheck, with_markers
from scripts.train_tiny_diffusion import FOLDER


def chat_ml(
    call,
    before="",
    between="",
    after="",
    thought="<think>{{ m.reasoning_content }}</think>",
    result="{{ m.content }}",
    end="<|im_end|>",
    prompt="",
):
    """`call` is Jinja for the function `f`."""
    return (
        "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }} "
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{{{ {between!r} if not loop.first }}}}{call}{{% endfor %}}{after}{end}"
        "{% else %}<|im_end|>{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant {prompt}{{% endif %}}"
    )


_NO_THINKING = "{{ '<think></think>' if enable_thinking is false }}"
_ARGUMENTS = "{{ f.arguments | tojson }}"
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}
{{- k }}:{{ value(x) }}
{%- endfor %}}{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ value(x) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

TEMPLATES = {
    "qwen-xml": chat_ml(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n"
        "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        between="\n",
        prompt="<think>{{ '</think>' if enable_thinking is false }}",
    ),
    "glm": chat_ml(
        "{{ '\n' }}<tool_call>{{ f.name }}{{ '\n' }}{% for k, v in f.arguments | items %}"
        "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
        "{% endfor %}</tool_call>",
        thought="{{ '\n' }}<think>{{ m.reasoning_content }}</think>",
        end="<|observation|>",
        prompt=_NO_THINKING,
    ),
    # As in Gemma 4, a message's text comes after its calls.
    "gemma4": _GEMMA_VALUE
    + chat_ml(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}<channel|>",
        end="{{ m.content }}<|tool_response>",
    ).replace("{% else %}{{ m.content }}", "{% elif not m.tool_calls %}{{ m.content }}"),
    "mistral": "{# [THINK] #}{% for m in messages[1:] if m.role == 'user' %}"
    "{{ raise_exception('answer first') if messages[messages.index(m) - 1].role in ('tool', 'user') }}"
    "{% endfor %}"
    + chat_ml("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS, thought="").replace(
        "{% else %}{{ m.content }}",
        "{% elif m.content is not string %}[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}"
        "{% else %}{{ m.content }}",
    ),
    "mistral-list": chat_ml(
        "{{ raise_exception('bad id') if c.id | length != 9 }}{{ dict(f, id=c.id) | tojson }}",
        *("[TOOL_CALLS][", ", ", "]"),
        thought="",
    ),
    # As DeepSeek's does, this template leaves it to its user to list the tools.
    "deepseek": chat_ml(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _ARGUMENTS + "<｜tool▁call▁end｜>",
        *("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
        prompt=_NO_THINKING,
    ).replace("{% if tools %}", "{% if false %}"),
    "deepseek-v3": chat_ml(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        "{{ f.arguments + '\n' }}```<｜tool▁call▁end｜>",  # It takes arguments only as text.
        *("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
        thought="",
    ),
    "kimi": chat_ml(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        f"{_ARGUMENTS}<|tool_call_end|>",
        *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        thought="",
    ),
    # As LFM2.5's does, this template writes no calls.
    "lfm2": "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant ' if add_generation_prompt }}",
    "harmony": """{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- else %}{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name -}}
<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}""",
}


def tokenizer_for(source, markup_is_special=True, tool_format=None):
    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    tokenizer.chat_template = source
    return with_markers(tokenizer, markup_is_special, tool_format)


@cache
def check_of(name, markup_is_special=True) -> TemplateCheck:
    return TemplateCheck(tokenizer_for(TEMPLATES[name], markup_is_special))
