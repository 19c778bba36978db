"""A job's settings as command-line flags, and a command line as a job's request."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from jobs.common.decorator import REQUESTS, build_request
from partitioning.io import InputError
from partitioning.io.settings import alternatives, choices, flag, repeatable


def parameters(command: str) -> list[click.Parameter]:
    """Returns click's options and arguments for a command, the required ones first."""
    fields = sorted(dataclasses.fields(REQUESTS[command]), key=lambda field: field.default is not dataclasses.MISSING)
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
    return [*map(_parameter, fields), as_json]


def _parameter(field: dataclasses.Field[Any]) -> click.Parameter:
    """Returns click's parameter for a setting.

    Values stay text, since the request converts them and has the defaults.
    """
    if not field.kw_only:
        return click.Argument(
            [field.name], nargs=-1 if repeatable(field) else 1, required=field.default is dataclasses.MISSING
        )
    kind, text = alternatives(field.type)[0], field.metadata["help"]
    if kind is bool:
        return click.Option([flag(field.name)], is_flag=True, default=None, help=text)
    if field.default is dataclasses.MISSING:
        text += " [required]"
    elif field.default not in (None, ()):
        text += (
            f" [default: {','.join(map(str, field.default)) if isinstance(field.default, tuple) else field.default}]"
        )
    metavar = "|".join(choices(field)) or field.metadata["metavar"] or "N"
    return click.Option([flag(field.name), field.name], metavar=metavar, help=text, multiple=True)


def arguments(command: str, given: dict[str, Any]) -> dict[str, Any]:
    """Turns what click parsed into the keyword arguments of the command's function."""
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


def parse(command: Sequence[str]) -> Any:
    """Returns the request that a command line makes, so that a mistake in it is refused before it reaches a cluster."""
    if (name := command[0]) not in REQUESTS:
        raise InputError(f"'{name}' is no command to submit. Give one after --, such as: -- train --graph ...")
    try:
        given = click.Command(name, params=parameters(name)).make_context(name, list(command[1:])).params
        return build_request(REQUESTS[name], (), arguments(name, given))
    except click.ClickException as error:
        raise InputError(f"{name}: {error.format_message()}") from None
