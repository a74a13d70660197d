"""The flags of `shoal batch`, its progress bar and its closing summary."""

import sys
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from shoal.cli.input.flags import ConstraintFlags, InferenceFlags, SamplingFlags, Timeout, name_option
from shoal.cli.input.models import require_model, served_models
from shoal.cli.input.signatures import grouped
from shoal.cli.output.terminal import CommandError, first_few, note

if TYPE_CHECKING:
    from rich.progress import Progress

    from shoal.cli.commands.batch.result_file import ResultFile

_VERSIONS_SHOWN = 5


@grouped
def batch(
    *,
    source: Annotated[str, Argument(metavar="IN.jsonl", help="The requests, or - for standard input.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT.jsonl", help="The results, or - for standard output.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Start again instead of resuming.")] = False,
    chat: Annotated[bool, Option("--chat", help="Send each text prompt as a user's message.")] = False,
    model: Annotated[
        str | None, name_option("--model", "For lines that name none. Unset: the first that can take each.")
    ] = None,
    any_model: Annotated[bool, Option("--any-model", help="Disregard the models that lines name.")] = False,
    strict_fields: Annotated[
        bool, Option("--strict-fields", help="Fail a line whose body has an unknown field.")
    ] = False,
    concurrency: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Lines in flight.")] = 128,
    retry_for: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long to retry while the cluster answers nothing.")
    ] = 300,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    timeout: Timeout = None,
    server: InferenceFlags,
) -> None:
    """Run a file of requests to generate, embed or rerank. After an interruption, run it again to resume.

    The sampling and constraint flags are the defaults for lines that do not set their own.
    """
    import asyncio

    from shoal.cli.commands.batch.lines import LineParser
    from shoal.cli.commands.batch.request_file import RequestFile
    from shoal.cli.commands.batch.result_file import open_output
    from shoal.cli.commands.batch.runner import BatchRunner
    from shoal.cli.input.records import open_records
    from shoal.client import AsyncClient

    parser = LineParser(asdict(sampling) | constraint.arguments(), model, chat, any_model, strict_fields)
    with open_records(source) as records:
        requests = RequestFile(records, parser)
        if not (total := requests.total):
            raise CommandError(f"{records.name} holds no requests")
        with server.connect(30) as client:
            models = served_models(client)
        if model:
            parser.check_model(require_model(models, model))
        with open_output(output, source, overwrite) as results:
            results.resume((record.line, digests) for record, digests in requests)
            if results.count:
                note(f"resuming: {output} has {results.count:,} of the {total:,} results")
            if results.order_unchecked:
                note(
                    f"{results.order_unchecked:,} of them came from an earlier release, which did not"
                    " record the order of a schema's keys; if that has changed, give --overwrite"
                )
            bar = _progress_bar(shown=sys.stderr.isatty() and not results.on_terminal)
            task = bar.add_task("", total=total, completed=results.count, failed=results.failed)

            async def run() -> None:
                tls = server.tls_arguments()
                async with AsyncClient(
                    server.address, api_key=server.api_key, timeout=timeout, **tls
                ) as client:
                    runner = BatchRunner(client, parser, models, concurrency, retry_for)
                    await runner.run(
                        islice(requests, results.count, None),
                        results,
                        lambda: bar.update(task, advance=1, failed=results.failed),
                    )

            try:
                with bar:
                    asyncio.run(run())
            except (KeyboardInterrupt, CommandError) as error:
                how = "; run it again" + " without --overwrite" * overwrite + " to resume"
                done = f"stopped after {results.count:,} of {total:,} results{how * results.resumable}"
                if isinstance(error, CommandError):
                    raise CommandError(f"{error} ({done})") from None
                note(done)
                raise Exit(130) from None
        _note_weights(results)
        if change := requests.find_change():
            raise CommandError(
                f"{requests.name} changed during the run: {change} (the output has results for"
                f" {results.count:,} of the {total:,} requests that it held at the start)"
            )
    if results.failed:
        message = f"{results.failed:,} of {total:,} requests failed, first on {results.first_failure}"
        raise CommandError(message)
    note(f"{total:,} of {total:,} requests succeeded")


def _progress_bar(shown: bool) -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        *(progress.BarColumn(), progress.MofNCompleteColumn(), "{task.fields[failed]} failed"),
        *(progress.TimeElapsedColumn(), progress.TimeRemainingColumn()),
        console=Console(stderr=True),
        disable=not shown,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


def _note_weights(results: "ResultFile") -> None:
    for model, counts in results.by_weights.items():
        versions = [f"{count:,} from {version}" for version, count in counts.items()]
        if len(versions) > 1:
            whose = f"the results of {model}" if model else "the results"
            listed = first_few(versions, _VERSIONS_SHOWN)
            note(f"{whose} mix {len(versions):,} versions of the weights: {listed}; each names its own")
    if any(results.by_weights.values()) and results.without_weights:
        note(f"{results.without_weights:,} earlier results do not name their weights, which may be others")
