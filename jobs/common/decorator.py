"""The `@job` decorator, which makes a public function: keyword arguments in, one JSON object out."""

import contextlib
import errno
import functools
import inspect
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from jobs.common.console import console
from jobs.common.request import REQUESTS, open_request
from jobs.common.settings import JobSettings
from partitioning.io import InputError, SagepipeError
from partitioning.io.machine import environment, thread_settings
from partitioning.io.redaction import redacted, redacted_error

P = ParamSpec("P")
R = TypeVar("R", bound=JobSettings)
Result = dict[str, Any]


def job(request: Callable[P, R]) -> Callable[[Callable[[R], Result]], Callable[P, Result]]:
    """Decorates a function of a request, which is the dataclass of all of a job's settings.

    The result takes the request's fields as arguments, as `help` and mypy can see.
    """

    def publish(function: Callable[[R], Result]) -> Callable[P, Result]:
        REQUESTS[function.__name__] = request

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            started = time.monotonic()
            with (
                _failures_explained(),
                open_request(request, args, kwargs) as built,
                console(built.quiet),
                environment(**thread_settings()),
            ):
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
