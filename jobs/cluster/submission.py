"""Prepares a command for Ray's Jobs API: it is checked here, and then uploaded with our code and its settings file."""

import contextlib
import dataclasses
import functools
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from jobs.cluster.connect import SUBMISSION_VARIABLE
from jobs.common.flags import parse
from partitioning.io import InputError, filesystem, fingerprint, is_local
from partitioning.io.settings import alternatives, shown
from partitioning.io.storage import absolute

_CODE = ("jobs", "partitioning", "pipeline")
_SETTINGS_FILE = "settings.yaml"
_OF_EACH_MACHINE = ("config", "cache_dir")


@dataclasses.dataclass(frozen=True)
class Submission:
    """A command line that has been checked, and the files that must travel with it."""

    words: list[str]
    settings_file: bytes | None
    paths: list[str]  # local ones, which the cluster must have too
    own_code: Path | None = None  # the module or package of --layer, if it is in the working directory

    @classmethod
    def of(cls, command: Sequence[str]) -> "Submission":
        """Checks a command line, and refuses one that names paths which the cluster cannot see."""
        words = list(command[1:] if command[0] == "sagepipe" and command[1:] else command)
        if words[0] == "submit":
            raise InputError("Give `submit` another command to run.")
        request, settings_file = parse(words), None
        if request.config:
            fs, path = filesystem(request.config)
            settings_file = fs.cat_file(path)
            words = [
                f"--config={_SETTINGS_FILE}"
                if word.startswith("--config=")
                else _SETTINGS_FILE
                if flag == "--config"
                else word
                for flag, word in zip(["", *words], words, strict=False)
            ]
        return cls(words, settings_file, list(_local_paths(request)), _own_code(getattr(request, "layer", None)))

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.words, repr(self.settings_file)])

    @contextlib.contextmanager
    def packed(self, first_line: str, deadline: float | None) -> Iterator[dict[str, Any]]:
        """Yields the arguments of Ray's `submit_job`.

        The job will print `first_line`, and end by the time `deadline`.
        """
        about = {"first_line": first_line, "deadline": str(deadline or "")}
        variables = {SUBMISSION_VARIABLE: json.dumps(about | {"paths": self.paths})}
        root = Path(__file__).parents[2]
        copy_package = functools.partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))
        with tempfile.TemporaryDirectory() as folder:
            for package in _CODE:
                copy_package(root / package, Path(folder, package))
            shutil.copy(root / "sagepipe.py", folder)
            if self.own_code:
                (copy_package if self.own_code.is_dir() else shutil.copy)(
                    self.own_code, Path(folder, self.own_code.name)
                )
            if self.settings_file is not None:
                Path(folder, _SETTINGS_FILE).write_bytes(self.settings_file)
            yield {
                "entrypoint": shlex.join(["python", "-m", "jobs.cli.submitted", *self.words]),
                "runtime_env": {"working_dir": folder, "env_vars": variables},
                "metadata": {"sagepipe": self.fingerprint} | about,
            }


def _own_code(layer: str | None) -> Path | None:
    """Returns the module or package of --layer, if it lies in the working directory and so must be uploaded."""
    if not layer:
        return None
    name = layer.partition(":")[0].partition(".")[0]
    if name in (*_CODE, "sagepipe"):
        raise InputError(f"--layer {layer}: sagepipe has a module named {name} itself. Rename yours.")
    if PathFinder.find_spec(name, [path for path in sys.path if os.path.abspath(path) != os.getcwd()]):
        return None  # it is installed, as it must be on the cluster
    return next((path for path in (Path(f"{name}.py"), Path(name)) if path.exists()), None)


def _local_paths(request: Any) -> Iterator[str]:
    """Yields each local path of the request as far as it exists here, since an output may be yet to be made."""
    for field in dataclasses.fields(request):
        value = getattr(request, field.name)
        if field.name in _OF_EACH_MACHINE or os.PathLike[str] not in alternatives(field.type):
            continue
        for url in filter(is_local, map(str, value) if isinstance(value, tuple) else [value] if value else []):
            if field.name == "only" and not os.path.exists(url):
                continue  # ids, and no path
            if not url.startswith(("/", "file://")):
                raise InputError(
                    f"{shown(field)} {url} is a path on this machine, which the cluster cannot see. Give a URL such as "
                    "s3://bucket/folder, or an absolute path that all machines share."
                )
            path = Path(absolute(url))
            yield str(next(place for place in (path, *path.parents) if place.exists()))
