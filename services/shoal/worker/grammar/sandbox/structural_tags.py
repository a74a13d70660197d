"""Translates a structural tag to Lark."""

import json
import re
from collections.abc import Mapping

from shoal.common.call_syntax.lark_syntax import lark_string, lark_text_or_token
from shoal.common.constraints import Structure


def structural_tag_to_lark(structures: list[Structure], special: Mapping[str, int]) -> str:
    """Free text, in which each trigger opens a structure. A lazy lexeme ends the text at the trigger."""
    tokens = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

    def spelled(text: str) -> str:
        return " ".join(lark_text_or_token(part, special) for part in tokens.split(text) if part)

    triggers = list(dict.fromkeys(structure.trigger for structure in structures))
    rules = [f"start: ({' | '.join(f'tag_{i}' for i in range(len(triggers)))})* TEXT?", "TEXT: /(?s:.*)/"]
    for index, trigger in enumerate(triggers):
        opening = f"text_{index}"
        if (first := tokens.match(trigger)) is not None:
            opening = f"({opening} | TEXT? <[{special[first[0]]}]> {spelled(trigger[first.end() :])})"
        bodies = [f"structure_{i}" for i, structure in enumerate(structures) if structure.trigger == trigger]
        rules.append(f"tag_{index}: {opening} ({' | '.join(bodies)})")
        rules.append(f"text_{index}[lazy]: TEXT {lark_string(trigger)}")
    for index, structure in enumerate(structures):
        begin = spelled(structure.begin.removeprefix(structure.trigger))
        end = spelled(structure.end)
        rules.append(f"structure_{index}: {begin} %json {json.dumps(structure.schema)} {end}")
    return "\n".join(rules)
