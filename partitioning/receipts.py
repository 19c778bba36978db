"""Work that is done once. A receipt says that a task has finished, what it returned, and which files it wrote."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from partitioning.manifest import fingerprint
from partitioning.storage import Digest, Folder

SCRATCH = "_scratch"


class Receipt(NamedTuple):
    result: Any
    files: dict[str, Digest]


def once(folder: Folder, task: str, function: Callable[[], Any]) -> Receipt:
    """Calls `function`, which writes under `folder` and returns a JSON value, unless an earlier try finished it."""
    return finished(folder, task) or perform(folder, task, function)


def perform(folder: Folder, task: str, function: Callable[[], Any]) -> Receipt:
    with folder.recording() as files:
        result = json.loads(json.dumps(function()))
    folder.write(_file(task), json.dumps([result, files, fingerprint([result, files])]).encode())
    return Receipt(result, files)


def finished(folder: Folder, task: str) -> Receipt | None:
    """The task's receipt, if it has one and every file is still as the task wrote it. This reads those files."""
    try:
        receipt = read_receipt(folder, task)
        return receipt if all(folder.digest(name) == digest for name, digest in receipt.files.items()) else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def read_receipt(folder: Folder, task: str) -> Receipt:
    result, files, checksum = folder.read_json(_file(task))
    if checksum != fingerprint([result, files]):
        raise ValueError(f"{folder}/{_file(task)} is damaged.")
    return Receipt(result, files)


def _file(task: str) -> str:
    return f"{SCRATCH}/{task}.done"
