"""The command line. Each command calls the public function of its name, and its flags are that function's arguments."""

import inspect
import io
import json
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click

from jobs.cli.help import JobCommand
from jobs.cli.summary import summary
from jobs.cli.tuning import tuned_process
from jobs.commands.dataset import dataset
from jobs.commands.demo import demo
from jobs.commands.doctor import doctor
from jobs.commands.embed import embed
from jobs.commands.evaluate import evaluate
from jobs.commands.explain import explain
from jobs.commands.info import info
from jobs.commands.partition import partition
from jobs.commands.plan import plan
from jobs.commands.recommend import recommend
from jobs.commands.run import run
from jobs.commands.schema import schema
from jobs.commands.similar import similar
from jobs.commands.submit import submit
from jobs.commands.targets import targets
from jobs.commands.train import train
from jobs.commands.tune import tune
from jobs.common import Result, printable
from jobs.common.flags import arguments
from jobs.nightly.command import nightly
from jobs.serve.command import serve
from partitioning.io import SagepipeError

COMMANDS: tuple[Callable[..., Result], ...] = (
    run,
    schema,
    targets,
    partition,
    train,
    tune,
    embed,
    explain,
    recommend,
    nightly,
    serve,
    evaluate,
    similar,
    dataset,
    submit,
    plan,
    info,
    doctor,
    demo,
)
_HELP = """GraphSAGE for graphs that live in Parquet.

\b
Examples:
  sagepipe demo
  sagepipe run --nodes lake/nodes --edges lake/edges --out out --workers 2
  sagepipe train --help
  sagepipe train --help-all

Exit status: 0 success, 2 bad input or usage, 3 `nightly` failed a check and published nothing, 4 another run has
locked the output, 1 any other failure.
"""


class _InOrder(click.Group):
    """Lists the commands in the order of `COMMANDS`, and not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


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

    return JobCommand(name, call, inspect.getdoc(function) or "")


def parser() -> click.Group:
    group = _InOrder(
        "sagepipe", help=_HELP, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
    )
    for function in COMMANDS:
        group.add_command(_command(function.__name__, function))
    return click.version_option(package_name="sagepipe", prog_name="sagepipe")(group)


def main() -> None:
    """The entry point of the `sagepipe` command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ids and labels need not fit the locale
    # A scheduler's request to stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tuned_process():
        parser()(prog_name="sagepipe")
