"""The command line. Its flags are the fields of the jobs' requests."""

import dataclasses
import importlib
import inspect
import io
import json
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click

from jobs.console import printable
from jobs.job import REQUESTS, Result
from jobs.summary import summary
from jobs.tuning import tuned_process
from partitioning.errors import SagepipeError
from partitioning.settings import alternatives, flag, repeatable

COMMANDS = (
    "run",
    "partition",
    "train",
    "embed",
    "nightly",
    "evaluate",
    "similar",
    "dataset",
    "submit",
    "info",
    "doctor",
    "demo",
)
_HELP = """GraphSAGE for graphs that live in Parquet.

\b
Examples:
  sagepipe demo
  sagepipe run --nodes lake/nodes --edges lake/edges --out out --workers 2
  sagepipe train --help

Exit status: 0 done, 2 bad input or usage, 3 a night held back, 4 another run holds the output, 1 anything else.
"""


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _parameter(field: dataclasses.Field[Any]) -> click.Parameter:
    """Values stay text, and absent ones None: the request converts and checks them, and knows the defaults."""
    if not field.kw_only:
        return click.Argument([field.name], nargs=-1 if repeatable(field) else 1)
    kind, text = alternatives(field.type)[0], field.metadata["help"]
    if kind is bool:
        return click.Option([flag(field.name)], is_flag=True, default=None, help=text)
    if field.default is dataclasses.MISSING:
        text += " [required]"
    elif field.default not in (None, ()):
        text += (
            f" [default: {','.join(map(str, field.default)) if isinstance(field.default, tuple) else field.default}]"
        )
    metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else field.metadata["metavar"] or "N"
    return click.Option([flag(field.name), field.name], metavar=metavar, help=text, multiple=True)


def _command(name: str, function: Callable[..., Result]) -> click.Command:
    def call(as_json: bool, **given: Any) -> None:
        try:
            result = function(**arguments(name, given))
        except SagepipeError as error:
            if given["verbose"]:
                traceback.print_exc()
            click.echo(printable(f"Error: {error}"), err=True)
            sys.exit(error.exit_status)
        click.echo(json.dumps(result) if as_json else printable(summary(name, result)))

    fields = sorted(dataclasses.fields(REQUESTS[name]), key=lambda field: field.default is not dataclasses.MISSING)
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
    text = (inspect.getdoc(function) or "").replace("Examples:", "\b\nExamples:")
    parameters = [*map(_parameter, fields), as_json]
    return click.Command(name, callback=call, params=parameters, help=text, short_help=text.split(".")[0] + ".")


def arguments(command: str, given: dict[str, Any]) -> dict[str, Any]:
    """What click parsed, as the arguments of the command's function."""
    values = {}
    for field in dataclasses.fields(REQUESTS[command]):
        if (value := given[field.name]) in (None, ()):
            continue
        if isinstance(value, tuple) and not repeatable(field):
            if len(set(value)) > 1:
                raise click.UsageError(f"{flag(field.name)} is given more than once.")
            value = value[0]
        values[field.name] = value
    return values


def parser() -> click.Group:
    group = _InOrder(
        "sagepipe", help=_HELP, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
    )
    for name in COMMANDS:
        group.add_command(_command(name, getattr(importlib.import_module(f"jobs.commands.{name}"), name)))
    return click.version_option(package_name="sagepipe", prog_name="sagepipe")(group)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ids and labels need not fit the locale
    # A scheduler's request to stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tuned_process():
        parser()(prog_name="sagepipe")
