"""The `@job` decorator, which makes a public function: keyword arguments in, one JSON object out.

A job's *request* is the dataclass of all its settings.
"""

import contextlib
import dataclasses
import errno
import functools
import inspect
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from jobs.common.console import console
from jobs.common.settings import JobSettings
from partitioning.io import InputError, SagepipeError
from partitioning.io.machine import environment, thread_settings
from partitioning.io.redaction import redacted, redacted_error
from partitioning.io.settings import Frame, alternatives, repeatable, shown
from pipeline.config.settings import CacheSettings

P = ParamSpec("P")
R = TypeVar("R", bound=JobSettings)
Result = dict[str, Any]

REQUESTS: dict[str, Any] = {}
"""Each job's name, and the dataclass that declares its settings."""


def job(request: Callable[P, R]) -> Callable[[Callable[[R], Result]], Callable[P, Result]]:
    """Decorates a function of a request.

    The result takes the request's fields as arguments, as `help` and mypy can see.
    """

    def publish(function: Callable[[R], Result]) -> Callable[P, Result]:
        REQUESTS[function.__name__] = request

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            started = time.monotonic()
            with _failures_explained():
                built = build_request(request, args, kwargs)
                with console(built.quiet), environment(**thread_settings()):
                    return timed(function(built), started)

        call.__signature__ = inspect.signature(request).replace(return_annotation=Result)  # type: ignore[attr-defined]
        return call

    return publish


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    """Turns the machine's failures into our errors, and keeps the secrets of URLs out of every traceback."""
    try:
        yield
    except OSError as error:
        raise _explained(error) from redacted_error(error)
    except MemoryError as error:
        raise InputError(f"This machine has too little memory for the job ({error}).") from redacted_error(error)
    except Exception as error:
        shown = redacted_error(error)
        if shown is error:
            raise
        if isinstance(error, SagepipeError):
            raise error from shown
        raise SagepipeError(f"{type(error).__name__}: {error}") from shown


def timed(result: Result, started: float) -> Result:
    """Adds the seconds since `started` to a result, and hides any secret in its path."""
    path = {"path": redacted(result["path"])} if result.get("path") else {}
    return {**result, **path, "seconds": round(time.monotonic() - started, 3)}


def build_request(request: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    """Builds a request from arguments, with those of --config beneath them, and notes which the user named."""
    fields = dataclasses.fields(request)
    if given.get("config"):
        names = {field.name for field in fields}
        given = {name: value for name, value in read_config(given["config"]).items() if name in names} | given
    positional = [field.name for field in fields if not field.kw_only]
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in (*given, *positional[: len(args)]):
            raise InputError(f"{shown(field)} is required.")
    if len(args) > len(positional) > 0 and repeatable(next(each for each in fields if each.name == positional[-1])):
        args = (*args[: len(positional) - 1], args[len(positional) - 1 :])
    cache = CacheSettings(cache_dir=given.get("cache_dir")).cache_folder
    of_tables = [field.name for field in fields if field.name in given and Frame in alternatives(field.type)]
    built = request(*args, **given | {name: _with_files(given[name], name, cache, given) for name in of_tables})
    object.__setattr__(built, "given", frozenset(name for name, value in given.items() if value is not None))
    return built


def _with_files(value: Any, name: str, cache_folder: Path, given: dict[str, Any]) -> Any:
    """Replaces a data frame, or each in a list, by the path of a file that holds it."""
    if isinstance(value, list | tuple):
        return [_with_files(item, name, cache_folder, given) for item in value]
    if not hasattr(type(value), "columns") and not hasattr(type(value), "schema"):
        return value.to_list() if hasattr(value, "to_list") else value
    from partitioning.tables.frames import save_frame

    return save_frame(value, name, cache_folder, given)


def read_config(url: Any) -> dict[str, Any]:
    """Reads a YAML file of settings. It may serve several commands, so any command's key is allowed."""
    from partitioning.io.yaml_files import read_yaml, suggestion

    read = functools.partial(read_yaml, str(url), "--config", "batch-size: 512")
    settings = read()
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
            raise InputError(f"{url}: '{key}' is nested too deeply. A list holds plain values, as in [25, 10].")
    # A mapping goes to the user's own code, and no setting knows the types of its values.
    mappings = [key for key, value in settings.items() if isinstance(value, dict)]
    if mappings:
        typed = read(as_text=False)
        settings |= {key: typed.get(key) for key in mappings}
    settings = {str(key).replace("-", "_"): value for key, value in settings.items()}
    known = {
        field.name.rstrip("_"): field.name for request in REQUESTS.values() for field in dataclasses.fields(request)
    }
    for key in settings.keys() - known:
        raise InputError(f"{url}: '{key}' is no setting. {suggestion(key, known, 'See --help.')}")
    return {known[key]: value for key, value in settings.items()}


def _disk_of(path: str | None) -> str:
    if not path or not os.path.isabs(path):
        return ""
    return f", on the one mounted at {next(filter(os.path.ismount, [Path(path), *Path(path).parents]))}"


def _explained(error: OSError) -> SagepipeError:
    """Turns an OSError into an error that names the path, and says what to do."""
    where = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SagepipeError(
            f"The disk is full{where}{_disk_of(error.filename)}. Free some space there, or move whichever of --out, "
            "--cache-dir and $TMPDIR is on it. The same command then resumes."
        )
    if isinstance(error, PermissionError | NotADirectoryError) or error.errno == errno.EROFS:
        return InputError(
            f"Access was refused{where}: {error.strerror or error}. Check the path, and your rights or keys."
        )
    if isinstance(error, FileNotFoundError):
        return InputError(
            f"Nothing is found{where}: {error.strerror or error}. Check the path, and that its bucket exists."
        )
    return SagepipeError(f"Storage failed{where}: {error.strerror or error}. The same command resumes.")
