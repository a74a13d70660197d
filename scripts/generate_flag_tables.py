"""Rewrites the tables at the end of docs/configuration.md, in the order of `shoal up --help`."""

from dataclasses import Field
from pathlib import Path
from typing import Any

from shoal.cli.commands.services import SERVICES
from shoal.cli.commands.up.command import WORKERS_HELP
from shoal.cli.input.settings_flags import fields_of
from shoal.cli.output.flag_help import MAIN_HEADING, group_flags
from shoal.common.settings import flag_name

PAGE = Path(__file__).resolve().parent.parent / "docs" / "configuration.md"
WORKERS_ROW = f"| `--workers N` | only `shoal up` | `1` | {WORKERS_HELP} |"


def row(setting: Field[Any]) -> str:
    value = setting.metadata["metavar"] or "\\|".join(setting.metadata.get("choices", ()))
    default = "" if setting.default is None or setting.default is False else f"`{setting.default}`"
    flag = f"`{f'{flag_name(setting.name)} {value}'.strip()}`"
    if setting.default is True:
        flag, default = f"{flag}, `{flag_name(f'no_{setting.name}')}`", "on"
    takers = [service for service, kind in SERVICES.items() if setting.name in fields_of(kind)]
    services = "all" if len(takers) == len(SERVICES) else ", ".join(takers)
    return f"| {flag} | {services} | {default} | {setting.metadata['help']} |"


def page() -> str:
    settings = fields_of(*SERVICES.values())
    rows = {"workers": WORKERS_ROW} | {name: row(setting) for name, setting in settings.items()}
    lines = []
    for heading, names in group_flags("up", rows).items():
        lines += [f"## {heading}", "", "| Flag | Services | Default | Meaning |", "|---|---|---|---|"]
        lines += [*(rows[name] for name in names), ""]
    return PAGE.read_text().partition(f"## {MAIN_HEADING}\n")[0] + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
