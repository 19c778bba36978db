"""Resumable tasks. A finished task leaves a receipt with its result and its files, and is not run again."""

import collections
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from partitioning.io.digests import Digest
from partitioning.io.progress import track
from partitioning.io.storage import SCRATCH, Folder, fingerprint

T = TypeVar("T")


class Receipt(NamedTuple):
    """What a finished task returned, and the digests of the files that it wrote."""

    result: Any
    files: dict[str, Digest]


def once(folder: Folder, task: str, function: Callable[[], Any]) -> Receipt:
    """Runs a task, unless an earlier try finished it. `function` writes under `folder` and returns a JSON value."""
    return finished(folder, task) or perform(folder, task, function)


def perform(folder: Folder, task: str, function: Callable[[], Any]) -> Receipt:
    """Runs a task whatever earlier tries did, and writes its receipt."""
    with folder.recording() as files:
        result = json.loads(json.dumps(function()))
    folder.write(_file(task), json.dumps([result, files, fingerprint([result, files])]).encode())
    return Receipt(result, files)


def finished(folder: Folder, task: str) -> Receipt | None:
    """Returns the task's receipt, if it has one and all its files are still as it wrote them.

    This reads those files.
    """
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


RunTasks = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]
"""Runs tasks somewhere, and yields their results in order."""


def in_threads(threads: int) -> RunTasks:
    """Returns a runner of tasks on this machine. Threads suffice, since NumPy and Arrow release the GIL."""

    def run(tasks: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        pool = ThreadPoolExecutor(threads)
        try:
            yield from pool.map(lambda task: task(), tasks)
        finally:
            pool.shutdown(cancel_futures=True)

    return run


def read_ahead(function: Callable[[int], T], numbers: range, threads: int = 2) -> Iterator[T]:
    """Yields `function` of each number in order, while threads work on no more than the next few."""
    with ThreadPoolExecutor(threads) as pool:
        pending = collections.deque(pool.submit(function, number) for number in numbers[:threads])
        for following in range(threads, len(numbers) + threads):
            result = pending.popleft().result()
            pending.extend(pool.submit(function, number) for number in numbers[following : following + 1])
            yield result


@dataclass(frozen=True)
class StageRunner:
    """Runs a job as stages of independent, resumable tasks, in threads or on Ray."""

    folder: Folder  # the tasks write under it
    run_tasks: RunTasks
    written: dict[str, Digest] = field(default_factory=dict)  # their files so far, but for those in the scratch folder

    @property
    def scratch(self) -> Folder:
        return self.folder / SCRATCH

    def run(self, stage: str, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Returns `function(task_name, *own_arguments)` for each of `arguments`. The results must be JSON values."""
        names = [f"{stage.replace(' ', '-')}-{number:06}" for number in range(len(arguments))]
        tasks = [
            functools.partial(once, self.folder, name, functools.partial(function, name, *own_arguments))
            for name, own_arguments in zip(names, arguments, strict=True)
        ]
        results = []
        for receipt in track(self.run_tasks(tasks), stage, len(tasks)):
            for name, digest in receipt.files.items():
                if not name.startswith(f"{SCRATCH}/"):
                    self.written[name] = digest
            results.append(receipt.result)
        return results
