"""Prepares a command for Ray's Jobs API: it is checked here, and then uploaded with our code and its YAML files."""

import contextlib
import dataclasses
import functools
import itertools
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

import yaml

from jobs.cluster.connect import COMMAND_FILE, SUBMISSION_VARIABLE
from jobs.common.flags import parse
from partitioning.io import InputError, filesystem, fingerprint, is_local, redacted
from partitioning.io.settings import alternatives, shown
from partitioning.io.storage import absolute
from partitioning.io.yaml_files import read_yaml

_CODE = ("jobs", "partitioning", "pipeline")
_CARRIED = {"--config": "settings.yaml", "--schema": "schema.yaml"}  # the names that they get on the cluster
_NEED_NOT_BE_SHARED = ("config", "schema", "cache_dir")


@dataclasses.dataclass(frozen=True)
class Submission:
    """A command line that has been checked, and the files that must travel with it."""

    words: list[str]
    files: dict[str, bytes]  # by the flag that names each
    paths: list[str]  # local ones, which the cluster must have too
    own_code: Path | None = None  # the module or package of --layer, if it is in the working directory

    @classmethod
    def of(cls, command: Sequence[str]) -> "Submission":
        """Checks a command line, and refuses one that names paths which the cluster cannot see."""
        words = list(command[1:] if command[0] == "sagepipe" and command[1:] else command)
        if words[0] == "submit":
            raise InputError("Give `submit` another command to run.")
        request = parse(words)
        paths = list(_local_paths(request))
        files = {}
        if request.config:
            fs, path = filesystem(request.config)
            files["--config"] = fs.cat_file(path)
        schema_url = getattr(request, "schema", None)
        if schema_url and is_local(schema_url):  # one in a store is read there, beside its tables
            schema, table_paths = _portable_schema(schema_url)
            files["--schema"] = schema
            paths += table_paths
        for flag in files:
            words = _with_flag(words, flag, _CARRIED[flag])
        return cls(words, files, paths, _own_code(getattr(request, "layer", None)))

    @property
    def shown_words(self) -> list[str]:
        """The command as Ray's dashboard and logs get it."""
        return [redacted(word) for word in self.words]

    @property
    def fingerprint(self) -> str:
        """Stays the same when a password or a signature changes."""
        texts = [redacted(data.decode(errors="replace")) for data in self.files.values()]
        return fingerprint([self.shown_words, texts])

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
                copy = copy_package if self.own_code.is_dir() else shutil.copy
                copy(self.own_code, Path(folder, self.own_code.name))
            for flag, data in self.files.items():
                Path(folder, _CARRIED[flag]).write_bytes(data)
            Path(folder, COMMAND_FILE).write_text(json.dumps(self.words))
            yield {
                "entrypoint": shlex.join(["python", "-m", "jobs.cli.submitted", *self.shown_words]),
                "runtime_env": {"working_dir": folder, "env_vars": variables},
                "metadata": {"sagepipe": self.fingerprint} | about,
            }


def _with_flag(words: list[str], flag: str, value: str) -> list[str]:
    """Returns a command line in which `flag` has `value`, be it there already or only in the settings file."""
    others = [
        word
        for before, word in itertools.pairwise(words)
        if flag not in (before, word) and not word.startswith(f"{flag}=")
    ]
    return [words[0], flag, value, *others]


def _portable_schema(url: str) -> tuple[bytes, list[str]]:
    """Returns a local schema with absolute paths, and those of its paths that the cluster must have too."""
    content = read_yaml(url, "--schema", "edges: {bought: {path: s3://lake/orders}}")
    sections = [section for section in content.values() if isinstance(section, dict)]
    entries = [entry for section in sections for entry in section.values() if isinstance(entry, dict)]
    shared = []

    def resolved(path: Any) -> Any:
        if isinstance(path, list):
            return [resolved(item) for item in path]
        if not isinstance(path, str) or not path or not is_local(path):
            return path
        if not path.startswith(("file://", "~")):
            path = os.path.join(os.path.dirname(url), path)
        shared.append(_shared_path(path, f"--schema {url}: the table"))
        return absolute(path)

    for entry in entries:
        if "path" in entry:
            entry["path"] = resolved(entry["path"])
    return yaml.safe_dump(content, sort_keys=False).encode(), shared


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
        if field.name in _NEED_NOT_BE_SHARED or os.PathLike[str] not in alternatives(field.type):
            continue
        if not value:
            continue
        urls = map(str, value) if isinstance(value, tuple) else [value]
        for url in filter(is_local, urls):
            if field.name == "only" and not os.path.exists(url):
                continue  # ids, and no path
            yield _shared_path(url, shown(field))


def _shared_path(url: str, named_by: str) -> str:
    """Returns as much of a local path as exists here, and refuses one that is relative."""
    if not url.startswith(("/", "file://")):
        raise InputError(
            f"{named_by} {url} is a path on this machine, which the cluster cannot see. Give a URL such as "
            "s3://bucket/folder, or an absolute path that all machines share."
        )
    path = Path(absolute(url))
    return str(next(place for place in (path, *path.parents) if place.exists()))
