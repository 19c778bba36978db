"""Generates docs/reference.md and the stubs that editors read. Run `python -m jobs.cli.reference` after a change."""

import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jobs.cli.help import by_section
from jobs.cli.main import COMMANDS
from jobs.commands.load_model import TrainedModel, load_model
from jobs.common.flags import parameters
from jobs.common.request import REQUESTS, settings_by_argument
from jobs.serve.command import ray_serve_app
from partitioning.io.settings import choices, repeatable

_NOTE = "generated from the code by `python -m jobs.cli.reference`"
_STUB_HEAD = f"""# This file is {_NOTE}.
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal

from jobs.cli.main import main as main
from jobs.commands.load_model import load_model as load_model
from jobs.serve.command import ray_serve_app as ray_serve_app
from partitioning.io.errors import BusyError as BusyError
from partitioning.io.errors import HeldBackError as HeldBackError
from partitioning.io.errors import InputError as InputError
from partitioning.io.errors import SagepipeError as SagepipeError
from partitioning.io.settings import Frame
from pipeline.sampling.dgl_import import import_dgl as import_dgl
"""
_INTRODUCTION = f"""# Reference

This page is {_NOTE}.
Each command is also a function, `sagepipe.train(batch_size=512, ...)`, that returns what `--json` prints.
A table's heading is its section in a [settings file](jobs.md#settings-files)."""


def _with_listed_args(docstring: str) -> str:
    """Turns a docstring's `Args:` section into a Markdown list."""
    text, _, args = docstring.partition("Args:\n")
    return text + re.sub(r"(?m)^    (\w+):", r"- `\1`:", args)


def manual() -> str:
    """Returns the page of all commands. A flag that several have alike is described at the first."""
    paragraphs = [_INTRODUCTION]
    described_at: dict[tuple[str, str], str] = {}
    for command in COMMANDS:
        text, _, examples = (inspect.getdoc(command) or "").partition("Examples:\n")
        paragraphs += [f"## {command.__name__}", text.strip(), f"```text\n{textwrap.dedent(examples)}\n```"]
        paragraphs += _flag_tables(command.__name__, described_at)
    for function in (load_model, TrainedModel.predict, TrainedModel.embed, TrainedModel.to_dgl, ray_serve_app):
        arguments = ", ".join(name for name in inspect.signature(function).parameters if name != "self")
        call = f"`{function.__name__}({arguments})`"
        paragraphs += [f"## {function.__qualname__}", call, _with_listed_args(inspect.getdoc(function) or "")]
    return "\n\n".join(paragraphs) + "\n"


def _flag_tables(command: str, described_at: dict[tuple[str, str], str]) -> list[str]:
    """Returns a table for each section of a command's flags, and then links to those that are described above.

    `described_at` has the command under which each (usage, meaning) first came up. This adds the new ones.
    """
    context = click.Context(click.Command(command))
    paragraphs = []
    shared: dict[str, list[str]] = {}
    for section, options in by_section(parameters(command)).items():
        rows = []
        for usage, meaning in filter(None, (option.get_help_record(context) for option in options)):
            first = described_at.setdefault((usage, meaning), command)
            if first == command or "[required]" in meaning:
                rows.append(f"| `{_cell(usage)}` | {_cell(meaning)} |")
            else:
                shared.setdefault(first, []).append(f"`{usage.split()[0]}`")
        if rows:
            paragraphs.append("\n".join([f"| {section.key} | {section.about} |", "| --- | --- |", *rows]))
    for first, flags in shared.items():
        sentence = f"As for [{first}](#{first}): {', '.join(flags)}."
        paragraphs.append(textwrap.fill(sentence, 120, break_on_hyphens=False))
    return paragraphs


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def stubs() -> str:
    """Returns each function with its arguments spelt out, which an editor cannot work out from a request's class."""
    return "\n".join([_STUB_HEAD, *map(_stub, COMMANDS)])


def _stub(command: Callable[..., Any]) -> str:
    request = REQUESTS[command.__name__]
    fields = dataclasses.fields(request)
    required_first = sorted(fields, key=lambda field: field.default is not dataclasses.MISSING)
    positional = [field for field in required_first if not field.kw_only]
    arguments = [_argument(field) for field in positional]
    arguments.append("*more: Any" if any(map(repeatable, positional)) else "*")
    arguments += [_argument(field) for field in required_first if field.kw_only]
    arguments += [f"{name}: bool = False" for name, setting in settings_by_argument(request).items() if name != setting]
    first_line = json.dumps((command.__doc__ or "").splitlines()[0])
    lines = [f"def {command.__name__}(", *(f"    {argument}," for argument in arguments), ") -> dict[str, Any]:"]
    return "\n".join([*lines, f'    ""{first_line}""', ""])


def _argument(field: dataclasses.Field[Any]) -> str:
    if choices(field):
        annotation = f"Literal{json.dumps(choices(field))}"
        if field.default is None:
            annotation += " | None"
    elif isinstance(field.type, type):
        annotation = field.type.__name__
    else:
        annotation = re.sub(r"\b(\w+\.)+(?=\w)", "", str(field.type))  # without the names of modules
    if field.default is dataclasses.MISSING:
        return f"{field.name}: {annotation}"
    default = json.dumps(field.default) if isinstance(field.default, str) else repr(field.default)
    return f"{field.name}: {annotation} = {default}"


GENERATED = {"docs/reference.md": manual, "sagepipe-stubs/__init__.pyi": stubs}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        Path(__file__).parents[2].joinpath(path).write_text(generate())
