"""A job's settings as command-line flags, and a command line as a job's request."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from typing import Any

import click

from jobs.common.request import REQUESTS, open_request
from partitioning.io import InputError
from partitioning.io.settings import choices, flag, is_boolean, negation, repeatable


def parameters(command: str) -> list[click.Parameter]:
    """Returns click's options and arguments for a command, the required ones first."""
    fields = sorted(dataclasses.fields(REQUESTS[command]), key=lambda field: field.default is not dataclasses.MISSING)
    as_json = click.Option(["--json/--no-json", "as_json"], help="Print the result as one JSON object.")
    names = {field.name for field in fields}
    return [*(_parameter(field, names) for field in fields), as_json]


def _parameter(field: dataclasses.Field[Any], names: set[str]) -> click.Parameter:
    """Returns click's parameter for a setting.

    Values stay text, since the request converts them and has the defaults.
    """
    is_required = field.default is dataclasses.MISSING
    if not field.kw_only:
        return click.Argument([field.name], nargs=-1 if repeatable(field) else 1, required=is_required)
    text = field.metadata["help"]
    if is_required:
        text += " [required]"
    elif field.default is not False and field.default not in (None, ()):
        text += f" [default: {_spelt(field.default)}]"
    if is_boolean(field) and (field.name.startswith("no_") or negation(field.name) in names):
        return click.Option([flag(field.name)], is_flag=True, default=None, help=text)
    if is_boolean(field):
        return click.Option([f"{flag(field.name)}/{flag(negation(field.name))}", field.name], default=None, help=text)
    metavar = "|".join(choices(field)) or field.metadata["metavar"] or "N"
    return click.Option([flag(field.name), field.name], metavar=metavar, help=text, multiple=True)


def _spelt(value: Any) -> str:
    """Returns a setting's value as it is written after its flag."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def as_flags(settings: dict[str, Any]) -> str:
    """Returns the words of a command line that gives these settings, quoted for a shell."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else negation(name)))
        else:
            words += [flag(name), _spelt(value)]
    return shlex.join(words)


def arguments(command: str, parsed: dict[str, Any]) -> dict[str, Any]:
    """Turns what click parsed into the keyword arguments of the command's function."""
    values = {}
    for field in dataclasses.fields(REQUESTS[command]):
        value = parsed[field.name]
        if value in (None, ()):
            continue
        if isinstance(value, tuple) and not repeatable(field):
            if len(set(value)) > 1:
                raise click.UsageError(f"{flag(field.name)} is given more than once.")
            value = value[0]
        values[field.name] = value
    return values


def parse(command: Sequence[str]) -> Any:
    """Returns the request that a command line makes, so that a mistake in it is refused before it reaches a cluster."""
    name, *words = command
    if name not in REQUESTS:
        raise InputError(
            f"'{name}' is not a command that can be submitted. Give one after --, such as: -- train --graph ..."
        )
    try:
        parsed = click.Command(name, params=parameters(name)).make_context(name, words).params
        with open_request(REQUESTS[name], (), arguments(name, parsed)) as request:
            return request
    except click.ClickException as error:
        raise InputError(f"{name}: {error.format_message()}") from None
