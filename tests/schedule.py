"""Runs that a test advances, pauses and kills at any call to storage. Each is a thread, and one moves at a time."""

import contextlib
import os
import threading
from types import SimpleNamespace

from jobs.output.lease import Lease
from partitioning.io import storage
from partitioning.io.errors import SagepipeError
from partitioning.io.retry import RetryingFileSystem
from partitioning.io.storage import Folder

TO_THE_END = float("inf")


class Killed(BaseException):
    """Raised by every call to storage that a killed run still makes, so that it cleans nothing up."""


class Run(threading.Thread):
    def __init__(self, function):
        super().__init__(daemon=True)
        self._function, self._allowed, self._dead = function, 0, False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.calls, self.ended, self.result, self.error = 0, False, None, None
        self.start()

    def run(self):
        self._go.acquire()
        try:
            self.result = self._function()
        except BaseException as error:
            self.error = error
        self.ended = True
        self._stopped.release()

    def advance(self, calls=TO_THE_END):
        """Lets it make that many calls, and pauses it just before the next. Only a refusal may end it in error."""
        if not self.ended:
            self._allowed = calls
            self._go.release()
            self._stopped.acquire()
        if self.error and not self._dead and not isinstance(self.error, SagepipeError):
            raise self.error
        return self

    def kill(self):
        self._dead = True
        self.advance()

    def before_a_call(self):
        if not self._allowed:
            self._stopped.release()
            self._go.acquire()
        if self._dead:
            raise Killed
        self._allowed -= 1
        self.calls += 1


def _stepping(function):
    def call(*args, **kwargs):
        if isinstance(run := threading.current_thread(), Run):
            run.before_a_call()
        return function(*args, **kwargs)

    return call


def schedule_storage(monkeypatch, local):
    """From here on, a `Run` obeys its test, and a run that starts finds that every earlier lease has expired."""
    calls = [(RetryingFileSystem, "_call")]
    if local:
        calls = [(os, name) for name in ("rename", "replace", "link", "remove", "unlink", "rmdir")]
        calls += [(Folder, name) for name in ("names", "files", "read", "create")]
    for owner, name in calls:
        monkeypatch.setattr(owner, name, _stepping(getattr(owner, name)))
    monkeypatch.setattr(storage, "ThreadPoolExecutor", lambda _: contextlib.nullcontext(SimpleNamespace(map=map)))
    monkeypatch.setattr(Lease, "_refuse_if_held", lambda *_: None)
    monkeypatch.setattr(Lease, "_renew", lambda _: None)
