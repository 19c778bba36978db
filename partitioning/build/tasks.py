"""Stages of independent tasks that talk through storage, and are not run again once they have finished."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from partitioning.progress import track
from partitioning.receipts import SCRATCH, once
from partitioning.storage import Digest, Folder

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
    folder: Folder  # the tasks write under it
    run_tasks: RunTasks
    written: dict[str, Digest] = field(default_factory=dict)  # their files so far, but for those in the scratch folder

    @property
    def scratch(self) -> Folder:
        return self.folder / SCRATCH

    def run(self, stage: str, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`function(name, *each)` for each of `arguments`. `name` is the task's own; results are JSON values."""
        names = [f"{stage.replace(' ', '-')}-{number:06}" for number in range(len(arguments))]
        tasks = [
            functools.partial(once, self.folder, name, functools.partial(function, name, *each))
            for name, each in zip(names, arguments, strict=True)
        ]
        results = []
        for receipt in track(self.run_tasks(tasks), stage, len(tasks)):
            self.written.update({name: d for name, d in receipt.files.items() if not name.startswith(f"{SCRATCH}/")})
            results.append(receipt.result)
        return results
