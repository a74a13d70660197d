"""Assembles the command. Its modules import gRPC, rich and the services late, so that it starts quickly."""

import os
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.cli.commands import admin, chat, doctor, fetch, generate, health, inspection, services, top
from shoal.cli.commands.batch.command import batch
from shoal.cli.commands.bench import command as bench
from shoal.cli.commands.up import command as up
from shoal.cli.commands.up import supervisor_link
from shoal.cli.input import settings_flags
from shoal.cli.output.flag_help import GroupedHelpCommand
from shoal.cli.output.terminal import CommandError, note
from shoal.common.errors import SetupError


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"shoal {metadata.version('shoal')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """An LLM inference cluster. Every flag is also a variable: --max-queue is SHOAL_MAX_QUEUE."""


def _warn_of_repeats(command: Any) -> None:
    """The last value of a flag wins, so that a script's flags can be overridden. The user is told."""
    parse = command.parse_args

    def parse_and_warn(context: Any, arguments: list[str]) -> Any:
        _, _, given = command.make_parser(context).parse_args(list(arguments))
        for flag, count in Counter(given).items():
            if count > 1 and not (flag.multiple or flag.is_flag):
                note(f"warning: {flag.opts[0]} is given {count} times, and only the last counts")
        return parse(context, arguments)

    command.parse_args = parse_and_warn


def _finish_commands(command: Any) -> None:
    """Gives each flag its environment variable, and each command its warning about repeated flags."""
    for child in getattr(command, "commands", {}).values():
        _finish_commands(child)
        _warn_of_repeats(child)
        for parameter in child.params:
            if parameter.param_type_name == "option" and parameter.envvar is None:
                parameter.envvar = settings_flags.variable_name(parameter.opts[0].removeprefix("--"))
                parameter.show_envvar = False


def build() -> Any:
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    app.command("up", cls=GroupedHelpCommand)(up.up)
    for name in services.SERVICES:
        app.command(name, cls=GroupedHelpCommand)(services.command(name))
    app.command("inspect")(inspection.inspect_model)
    app.command("doctor")(doctor.doctor)
    for command in (fetch.fetch, generate.generate, chat.chat, batch, top.top, bench.bench, health.health):
        app.command()(command)
    app.add_typer(admin.app, name="admin")
    root = typer.main.get_command(app)
    _finish_commands(root)
    return root


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # On macOS every subprocess starts by `fork`, which runs gRPC's fork handlers, and they can crash there.
    # No child of this process uses the gRPC that it inherits. gRPC reads this as it is imported.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115  It is None when closed.
    supervised = supervisor_link.attach()
    try:
        build()(prog_name="shoal", max_content_width=120)
    except Exception as error:
        from shoal.client import ShoalError

        if not isinstance(error, CommandError | SetupError | ShoalError):
            raise
        if supervised:
            supervisor_link.report(str(error))
        else:
            note(f"error: {error}")
        sys.exit(1)
