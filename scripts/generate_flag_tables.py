"""Rewrites the tables at the end of docs/configuration.md from the services' settings."""

from dataclasses import fields
from pathlib import Path

from shoal.common.settings import SchedulerSettings, TokenizerSettings, WorkerSettings, flag_name

PAGE = Path(__file__).resolve().parent.parent / "docs" / "configuration.md"
START = "## Every service\n"
SERVICES = {"Tokenizer": TokenizerSettings, "Scheduler": SchedulerSettings, "Worker": WorkerSettings}


def page() -> str:
    common = set.intersection(*({each.name for each in fields(kind)} for kind in SERVICES.values()))
    tables = {"Every service": [each for each in fields(WorkerSettings) if each.name in common]}
    tables |= {name: [f for f in fields(kind) if f.name not in common] for name, kind in SERVICES.items()}
    lines = []
    for title, settings in tables.items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for each in settings:
            value = each.metadata["metavar"] or "\\|".join(each.metadata.get("choices", ()))
            default = "" if each.default is None or each.default is False else f"`{each.default}`"
            flag = f"`{f'{flag_name(each.name)} {value}'.strip()}`"
            if each.default is True:
                flag, default = f"{flag}, `{flag_name(f'no_{each.name}')}`", "on"
            lines.append(f"| {flag} | {default} | {each.metadata['help']} |")
        lines.append("")
    return PAGE.read_text().partition(START)[0] + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
