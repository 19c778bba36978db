"""Several workers without Ray Train, whose every start takes seconds: lasting processes in one gloo group.

with on_worker_group(2) as group:
    sagepipe.train(graph=graph, out=model)  # on two workers
    group.run(function)  # every worker's result; `function` must be importable, or a partial of one
"""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest

from jobs.cluster.launcher import Launcher
from partitioning.io.progress import log
from tests.graphs import ROOT

HANG_SECONDS = 120
GRACE_SECONDS = 5  # for the other workers to end, once one has failed


@functools.cache
def _fork_server():
    """A context whose processes are forked with torch and DGL imported, which saves each of them seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _own_variables(gpus=False).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        multiprocessing.forkserver.ensure_running()
    return context


def _own_variables(gpus):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if not gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


class LocalWorkerGroup:
    """Starts when first used, and again after a run that left its workers out of step."""

    def __init__(self, size, gpus):
        self.size, self._gpus = size, gpus
        self.errors = {}  # of the last run, by rank
        self._processes, self._pipes, self._folder = [], [], None
        atexit.register(self.close)

    def _start(self):
        context = multiprocessing.get_context("spawn") if self._gpus else _fork_server()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, self.size, self._gpus, self._folder.name), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, function):
        """Each worker's result, by rank. Raises the first error, and passes on the first worker's log."""
        if not self._processes:
            self._start()
        results, self.errors = {}, {}
        try:
            for pipe in self._pipes:
                pipe.send((function, dict(os.environ)))
            deadline = time.monotonic() + HANG_SECONDS
            while len(results) + len(self.errors) < self.size:
                ready = wait(self._pipes, max(deadline - time.monotonic(), 0))
                if not ready and self.errors:
                    break
                assert ready, f"The workers hang: only {sorted(results)} of {self.size} have ended."
                for pipe in ready:
                    kind, content = pipe.recv()
                    if kind == "log":
                        log.log(content[0], "%s", content[1])
                    elif kind == "result":
                        results[self._pipes.index(pipe)] = content
                    else:
                        self.errors[self._pipes.index(pipe)] = content
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        finally:
            if self.size not in (len(results), len(self.errors)):
                self.close()
        if self.errors:
            raise next(iter(self.errors.values()))
        return [results[rank] for rank in range(self.size)]


_group_of = functools.cache(LocalWorkerGroup)


@contextlib.contextmanager
def on_worker_group(size, gpus=False):
    """Within it, train and embed run on `size` workers of one thread each, whatever `workers` they are given.

    With `gpus`, each has the GPU of its rank, and the group is NCCL's.
    """
    group = _group_of(size, gpus)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "run_on_workers", lambda _launcher, function, *_, **__: group.run(function)[0])
        yield group


class _Forward(logging.Handler):
    def __init__(self, pipe):
        super().__init__()
        self._pipe = pipe

    def emit(self, record):
        self._pipe.send(("log", (record.levelno, record.getMessage())))


def _serve(pipe, rank, size, gpus, folder):
    own = _own_variables(gpus)
    os.environ.update(own)
    import numpy as np
    import torch

    # Forked workers start with the same random state, which would hide a draw that they must agree on.
    torch.seed()
    np.random.seed()
    torch.set_num_threads(1)
    if gpus:
        torch.cuda.set_device(rank)
    backend = "nccl" if gpus else "gloo"
    torch.distributed.init_process_group(backend, init_method=f"file://{folder}/group", rank=rank, world_size=size)
    log.setLevel(logging.INFO)
    log.addHandler(_Forward(pipe) if rank == 0 else logging.NullHandler())
    with contextlib.suppress(EOFError):
        while True:
            function, environment = pipe.recv()
            os.environ.clear()
            os.environ.update(environment | own)
            try:
                pipe.send(("result", function()))
            except Exception as error:
                error.add_note(f"On worker {rank}:\n{traceback.format_exc()}")
                pipe.send(("error", error))
