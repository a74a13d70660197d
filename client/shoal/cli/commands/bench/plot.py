"""The figures of `shoal bench`, as a picture."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shoal.cli.output.terminal import CommandError

_FORMATS = (".png", ".svg", ".pdf")
_TIMES = {
    "first_token_seconds": "First token (ms)",
    "per_token_seconds": "Each later token (ms)",
    "latency_seconds": "Whole request (ms)",
}


def check(path: str) -> None:
    """Checks the path and the library before the run, so that its results are not lost to them."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise CommandError(f"--plot {path}: the name must end in one of {', '.join(_FORMATS)}")
    if not Path(path).parent.is_dir():
        raise CommandError(f"--plot {path}: there is no such folder")
    if not find_spec("matplotlib"):
        raise CommandError("--plot needs Shoal's `plot` extra (in a clone: pip install '.[plot]')")


def draw(reports: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 1.5 + 0.75 * len(reports)), layout="constrained")
    throughput, *panels = figure.subplots(1, 1 + len(_TIMES), sharey=True)
    names = [each["workload"] + f"\n({each['failed']} failed)" * bool(each["failed"]) for each in reports]
    throughput.set_yticks(range(len(reports)), names)
    throughput.invert_yaxis()
    throughput.set_title("Output tokens/s")
    bars = throughput.barh(range(len(reports)), [each["output_tokens_per_second"] for each in reports], 0.5)
    throughput.bar_label(bars, fmt="{:,.1f}", padding=2)
    for panel, (key, title) in zip(panels, _TIMES.items(), strict=True):
        panel.set_title(title)
        for place, (rank, color) in enumerate({"p50": "#fdbe85", "p90": "#fd8d3c", "p99": "#a63603"}.items()):
            times = [1000 * each[key].get(rank, float("nan")) for each in reports]
            rows = [row + (place - 1) * 0.27 for row in range(len(reports))]
            bars = panel.barh(rows, times, 0.27, color=color, label=rank)
            panel.bar_label(bars, fmt=lambda ms: f"{ms:,.{int(ms < 100)}f}", padding=2, fontsize="small")
    for panel in figure.axes:
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=panels[0].containers, loc="outside lower right", ncols=3, frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise CommandError(f"--plot {path}: {error.strerror}") from None
