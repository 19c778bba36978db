"""Generates docs/reference.md and the stubs that editors read. Run `python -m jobs.cli.reference` after a change."""

import dataclasses
import inspect
import json
import re
import textwrap
from pathlib import Path
from typing import Any

import click

from jobs.cli.main import COMMANDS
from jobs.commands.load_model import TrainedModel, load_model
from jobs.common.decorator import REQUESTS
from jobs.common.flags import by_section, parameters
from partitioning.io.settings import choices, repeatable

_NOTE = "generated from the code by `python -m jobs.cli.reference`"
_STUB_HEAD = f"""# This file is {_NOTE}.
from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal

from jobs.cli.main import main as main
from jobs.commands.load_model import load_model as load_model
from partitioning.io.errors import BusyError as BusyError
from partitioning.io.errors import HeldBackError as HeldBackError
from partitioning.io.errors import InputError as InputError
from partitioning.io.errors import SagepipeError as SagepipeError
from partitioning.io.settings import Frame
from pipeline.sampling.dgl_import import import_dgl as import_dgl
"""


def manual() -> str:
    """Returns the page of all commands. A flag that several have alike is described at the first."""
    lines, described = ["# Reference", "", f"This page is {_NOTE}."], dict[tuple[str, str], str]()
    lines += [
        "Each command is also a function, `sagepipe.train(batch_size=512, ...)`, that returns what `--json` prints."
    ]
    for function in COMMANDS:
        name, (text, _, examples) = function.__name__, (inspect.getdoc(function) or "").partition("Examples:\n")
        lines += ["", f"## {name}", "", text.strip(), "", "```text", textwrap.dedent(examples), "```"]
        context, shared = click.Context(click.Command(name)), dict[str, list[str]]()
        for title, options in by_section(name, parameters(name)).items():
            rows = []
            for usage, meaning in filter(None, (option.get_help_record(context) for option in options)):
                if (first := described.setdefault((usage, meaning), name)) == name or "[required]" in meaning:
                    rows.append("| `{}` | {} |".format(*(each.replace("|", "\\|") for each in (usage, meaning))))
                else:
                    shared.setdefault(first, []).append(f"`{usage.split()[0]}`")
            lines += ["", f"| {title} | |", "| --- | --- |", *rows] if rows else []
        for first, flags in shared.items():
            lines += [
                "",
                textwrap.fill(f"As for [{first}](#{first}): {', '.join(flags)}.", 120, break_on_hyphens=False),
            ]
    for each in (load_model, TrainedModel.embed, TrainedModel.to_dgl):
        arguments = ", ".join(name for name in inspect.signature(each).parameters if name != "self")
        lines += ["", f"## {each.__qualname__}", "", f"`{each.__name__}({arguments})`", "", inspect.getdoc(each) or ""]
    return "\n".join(lines) + "\n"


def stubs() -> str:
    """Returns each function with its arguments spelt out, which an editor cannot work out from a request's class."""
    lines = [_STUB_HEAD]
    for function in COMMANDS:
        fields = sorted(
            dataclasses.fields(REQUESTS[function.__name__]),
            key=lambda f: (f.kw_only, f.default is not dataclasses.MISSING),
        )
        positional, named = (
            [_argument(field) for field in fields if field.kw_only == kw_only] for kw_only in (False, True)
        )
        star = "*more: Any" if any(repeatable(field) for field in fields if not field.kw_only) else "*"
        summary = json.dumps((function.__doc__ or "").splitlines()[0])
        lines += [f"def {function.__name__}(", *(f"    {each}," for each in [*positional, star, *named])]
        lines += [") -> dict[str, Any]:", f'    ""{summary}""', ""]
    return "\n".join(lines)


def _argument(field: dataclasses.Field[Any]) -> str:
    kind = field.type.__name__ if isinstance(field.type, type) else re.sub(r"\b(\w+\.)+(?=\w)", "", str(field.type))
    if words := choices(field):
        kind = f"Literal{json.dumps(words)}" + " | None" * (field.default is None)
    default = json.dumps(field.default) if isinstance(field.default, str) else repr(field.default)
    return f"{field.name}: {kind}" + ("" if field.default is dataclasses.MISSING else f" = {default}")


GENERATED = {"docs/reference.md": manual, "sagepipe-stubs/__init__.pyi": stubs}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        Path(__file__).parents[2].joinpath(path).write_text(generate())
