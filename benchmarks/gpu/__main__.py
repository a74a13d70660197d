"""The triton back end's speed on a card, beside baselines from the same run. docs/gpu.md lists the parts.

    python -m benchmarks.gpu [PART ...] [--scale X]
    python -m benchmarks.gpu --tiny --device cpu      # checks this script, through the interpreter

It downloads nothing: the weights are random, and the tokenizer is made up. Speculation is off, since a random
model repeats itself and guesses would flatter it. Each contender has the card to itself.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.card import measure_card
from benchmarks.gpu.measurement import Setup, Speed, in_own_process, measure_alone
from benchmarks.gpu.parts import PARTS, Comparison, Contender, plan_runs
from benchmarks.gpu.traffic import Traffic

Results = dict[tuple[Contender, Traffic], Speed]

_WORKER = {"backend": "triton", "random_weights": True, "speculative_tokens": 0}
_TOY_WORKER = {"max_running": 2, "max_step_tokens": 32, "kv_cache_tokens": 256, "context_length": 128}


def run(contender: Contender, kinds: list[Traffic], options: argparse.Namespace) -> tuple[list[Speed], bool]:
    model = contender.model.shrunk() if options.tiny else contender.model
    sized = [each.shrunk() if options.tiny else each.scaled(options.scale) for each in kinds]
    worker = _WORKER | (_TOY_WORKER if options.tiny else {}) | {"device": options.device} | contender.flags
    print(f"\n{contender.name}, on {model.name}")
    with tempfile.TemporaryDirectory() as folder:
        model.write(Path(folder))
        return measure_alone(contender.measure, Setup(model, Path(folder), options.device, worker, sized))


def print_table(comparisons: dict[str, list[Comparison]], results: Results) -> None:
    def cells(speed: Speed | None) -> list[str]:
        if not speed:
            return ["failed", ""]
        return [f"{speed.tokens_per_second:,.1f}", f"{gap * 1e3:.1f}" if (gap := speed.token_seconds) else ""]

    figures = ["tokens/s", "ms/token"]
    rows = [["part", "traffic", *figures, "baseline", *figures, "ratio", "H100 goal"]]
    for part, listed in comparisons.items():
        for each in listed:
            own = results.get((each.contender, each.traffic))
            other = results.get((each.baseline, each.baseline_traffic))
            baseline = each.baseline_traffic.name if each.baseline == each.contender else each.baseline.name
            ratio = f"{own.tokens_per_second / other.tokens_per_second:,.0%}" if own and other else ""
            rows.append([part, each.traffic.name, *cells(own), baseline, *cells(other), ratio, each.goal])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        aligned = zip(row, "<<>><>>>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in aligned).rstrip())


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of requests")
    parser.add_argument("--tiny", action="store_true", help="toy models, and a few short requests")
    options = parser.parse_args()
    if unknown := [each for each in options.parts if each not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    if not 0 < options.scale <= 3:
        parser.error("--scale must be above 0 and at most 3, which fills the scheduler's queue")
    if options.tiny and options.scale != 1:
        parser.error("--tiny has a fixed number of requests, so it takes no --scale")
    if options.device == "cpu" and not options.tiny:
        parser.error("--device cpu needs --tiny: the interpreter is far too slow for a real model")
    return options


def main() -> None:
    options, began = read_options(), time.monotonic()
    # Whoever reads through a pipe, or stops the run early, still gets each line as it is printed.
    os.environ["PYTHONUNBUFFERED"] = "1"
    sys.stdout.reconfigure(line_buffering=True)
    try:
        card = in_own_process(measure_card, options.device)
    except Exception as error:
        raise SystemExit(f"--device {options.device} does not work here: {error}") from None
    comparisons = {name: PARTS[name] for name in options.parts or PARTS}
    results: Results = {}
    failed = []
    for contender, kinds in plan_runs([each for part in comparisons.values() for each in part]).items():
        speeds, went_well = run(contender, kinds, options)
        results |= {(contender, kind): speed for kind, speed in zip(kinds, speeds, strict=False)}
        failed += [] if went_well else [f"{contender.name} on {contender.model.name}"]
    remark = ", with toy models" if options.tiny else f", at --scale {options.scale:g}" * (options.scale != 1)
    inputs = " (input tokens/s for embeddings)" * ("embeddings" in comparisons)
    print(f"\nOutput tokens/s{inputs} on {card}{remark}. The run took {time.monotonic() - began:.0f} s.")
    print_table(comparisons, results)
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
