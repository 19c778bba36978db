"""Stages of independent tasks that talk through storage, and are not run again once they have finished."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partitioning.progress import track
from partitioning.storage import Folder

Task = Callable[[], Any]
RunTasks = Callable[[Sequence[Task]], Iterable[Any]]
"""Runs tasks somewhere, and yields their results in order."""


def in_threads(threads: int) -> RunTasks:
    """Threads suffice on one machine, since NumPy and Arrow release the interpreter lock."""

    def run(tasks: Sequence[Task]) -> Iterator[Any]:
        pool = ThreadPoolExecutor(threads)
        try:
            yield from pool.map(lambda task: task(), tasks)
        finally:
            pool.shutdown(cancel_futures=True)

    return run


@dataclass(frozen=True)
class Stages:
    scratch: Folder
    run_tasks: RunTasks

    def run(self, stage: str, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`function(name, *each)` for each of `arguments`. `name` is the task's own; results are JSON values."""
        prefix = stage.replace(" ", "-")
        tasks = [
            functools.partial(_once, self.scratch, f"{prefix}-{number:06}", function, each)
            for number, each in enumerate(arguments)
        ]
        return list(track(self.run_tasks(tasks), stage, len(tasks)))


def _once(scratch: Folder, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return scratch.read_json(f"{name}.done")
    except (FileNotFoundError, ValueError):
        receipt = json.dumps(function(name, *arguments))
        scratch.write(f"{name}.done", receipt.encode())
        return json.loads(receipt)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
