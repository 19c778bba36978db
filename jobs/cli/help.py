"""A command's help: `--help` has the flags that most people need, and `--help-all` has all, in sections."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from jobs.common.flags import parameters
from jobs.common.sections import SECTIONS, Section, section_of
from partitioning.io import redacted

_WIDEST_FLAG = 22  # a wider one gets a line of its own
_COLUMNS = "id_column feature_columns text_columns label_column src_column dst_column"
_SEARCH = "approximate workers device overwrite config as_json"
# What `--help` shows, in this order. A command that is not here has so few flags that it shows them all.
COMMON_FLAGS = {
    "run": f"nodes edges schema question out {_COLUMNS} predictions recommend dry_run",
    "partition": f"nodes edges schema out {_COLUMNS} src_type dst_type time_column directed",
    "train": "graph out preset objective targets horizon epochs minutes dim workers device config dry_run",
    "tune": "graph out trials minutes objective targets horizon metric workers device config",
    "embed": "graph model out predictions threshold only at workers device overwrite config dry_run",
    "explain": "root graph model dst at top threshold layer config as_json",
    "recommend": f"graph embeddings model out k only candidates include_linked {_SEARCH}",
    "nightly": "nodes edges schema model root date keep predictions recommend force workers config dry_run",
    "serve": "root graph model host port address replicas threshold config",
    "similar": f"embeddings top type all out {_SEARCH}",
    "plan": "graph num_nodes num_edges num_features workers memory_gb disk_gb gpus gpu_memory_gb dim fanouts as_json",
    "demo": "out workers device overwrite as_json",
}


def by_section(options: Sequence[click.Parameter]) -> dict[Section, list[click.Option]]:
    """Groups a command's flags, in the order in which they are shown."""
    groups: dict[Section, list[click.Option]] = {section: [] for section in SECTIONS}
    for option in options:
        if isinstance(option, click.Option):
            groups[section_of(str(option.name))].append(option)
    return {section: group for section, group in groups.items() if group}


class JobCommand(click.Command):
    """A command whose flags are the settings of the job of its name."""

    def __init__(self, name: str, callback: Callable[..., None], description: str) -> None:
        self._settings = parameters(name)
        self._help_all = click.Option(
            ["--help-all"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=self._print_all,
            help="Show every flag, in the sections that a --config file may have.",
        )
        super().__init__(
            name,
            callback=callback,
            params=[*self._settings, self._help_all],
            help=description.replace("Examples:", "\b\nExamples:"),  # click does not wrap a paragraph after \b
            short_help=description.split(".")[0] + ".",
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:  # it may quote a URL
            if redacted(error.format_message()) == error.format_message():
                raise
            raise click.UsageError(redacted(error.format_message()), ctx) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {option.name: option for option in self._settings if isinstance(option, click.Option)}
        common = COMMON_FLAGS[self.name].split() if self.name in COMMON_FLAGS else list(options)
        shown = [options[name] for name in common if name in options]
        _write_flags(ctx, formatter, "Options", [*shown, self._help_all, self.get_help_option(ctx)])
        if len(shown) < len(options):
            formatter.write_paragraph()
            formatter.write_text(f"--help-all shows {len(options) - len(shown)} more flags.")

    def _print_all(self, ctx: click.Context, _option: click.Parameter, wanted: bool) -> None:
        if not wanted:
            return
        formatter = ctx.make_formatter()
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        for section, options in by_section(self._settings).items():
            _write_flags(ctx, formatter, f"{section.key} ({section.about})", options)
        click.echo(formatter.getvalue(), nl=False)
        ctx.exit()


def _write_flags(ctx: click.Context, formatter: click.HelpFormatter, title: str, options: Sequence[Any]) -> None:
    with formatter.section(title):
        formatter.write_dl([option.get_help_record(ctx) for option in options], col_max=_WIDEST_FLAG)
