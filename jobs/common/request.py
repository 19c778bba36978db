"""Builds a job's *request*, the dataclass of all its settings, from arguments and a --config file."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioning.io import InputError
from partitioning.io.settings import Frame, alternatives, flag, is_boolean, negation, repeatable, shown, to_boolean
from pipeline.config.settings import CacheSettings

REQUESTS: dict[str, Any] = {}
"""Each job's name, and the dataclass that declares its settings."""


@contextlib.contextmanager
def open_request(request_class: Any, args: tuple[Any, ...], arguments: dict[str, Any]) -> Iterator[Any]:
    """Yields the request of a call, which notes where each of its settings came from.

    Args:
        request_class: The job's dataclass.
        args: The call's positional arguments.
        arguments: Its keyword arguments, which win over those of the file in `config`.
    """
    fields = dataclasses.fields(request_class)
    positional = [field for field in fields if not field.kw_only]
    if len(args) > len(positional) > 0 and repeatable(positional[-1]):
        args = (*args[: len(positional) - 1], args[len(positional) - 1 :])
    by_position = [field.name for field in positional[: len(args)]]

    from_call = _without_negations(request_class, arguments)
    from_file = _read_file(request_class, arguments.get("config"), hidden=[*arguments, *by_position])
    values = _without_negations(request_class, from_file) | from_call
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in (*values, *by_position):
            raise InputError(f"{shown(field)} is required.")

    with _folder_for_frames(values) as folder:
        tables = [field.name for field in fields if field.name in values and Frame in alternatives(field.type)]
        files = {name: _with_files(values[name], name, folder, values) for name in tables}
        request = request_class(*args, **values | files)
        given = frozenset(name for name, value in values.items() if value is not None)
        object.__setattr__(request, "given", given)
        object.__setattr__(request, "from_config", given.difference(from_call))
        yield request


def settings_by_argument(*request_classes: Any) -> dict[str, str]:
    """Returns every keyword argument that some jobs take, and the setting that it sets."""
    fields = [field for request_class in request_classes for field in dataclasses.fields(request_class)]
    negations = {negation(field.name): field.name for field in fields if is_boolean(field)}
    return negations | {field.name: field.name for field in fields}


def _read_file(request_class: Any, url: Any, hidden: list[str]) -> dict[str, Any]:
    """Returns the arguments that a --config file gives this job, but for the `hidden`. It may serve other jobs too."""
    if not url:
        return {}
    from jobs.common.config_file import read_config

    values = read_config(str(url), settings_by_argument(*REQUESTS.values()))
    wanted = settings_by_argument(request_class).keys() - hidden
    return {name: value for name, value in values.items() if name in wanted}


def _without_negations(request_class: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Turns each `no_x=True` into `x=False`. As a flag that is left out does, `no_x=False` says nothing."""
    settings = settings_by_argument(request_class)
    values = {name: value for name, value in arguments.items() if settings.get(name, name) == name}
    for name in arguments.keys() - values.keys():
        if not to_boolean(name, arguments[name]):
            continue
        setting = settings[name]
        if to_boolean(setting, values.get(setting, False)):
            raise InputError(f"{flag(setting)} and {flag(name)} contradict each other. Give one of them.")
        values[setting] = False
    return values


@contextlib.contextmanager
def _folder_for_frames(values: dict[str, Any]) -> Iterator[Path]:
    """Yields where data frames are saved. That is the cache, so that a job resumes, but a dry run leaves nothing."""
    if to_boolean("dry_run", values.get("dry_run", False)):
        with tempfile.TemporaryDirectory(prefix="sagepipe-") as folder:
            yield Path(folder)
    else:
        yield _cache_folder(values)


def _with_files(value: Any, name: str, folder: Path, arguments: dict[str, Any]) -> Any:
    """Replaces a data frame, or each in a list, by the path of a file that holds it."""
    if isinstance(value, list | tuple):
        return [_with_files(item, name, folder, arguments) for item in value]
    if not hasattr(type(value), "columns") and not hasattr(type(value), "schema"):
        return value.to_list() if hasattr(value, "to_list") else value
    from partitioning.schema.frames import save_frame

    saved = Path(save_frame(value, name, folder, arguments))
    in_cache = _cache_folder(arguments) / saved.relative_to(folder)  # by which a dry run recognises an earlier run
    return str(in_cache if in_cache.exists() else saved)


def _cache_folder(values: dict[str, Any]) -> Path:
    return CacheSettings(cache_dir=values.get("cache_dir")).cache_folder
