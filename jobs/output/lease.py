"""A lease on an output folder, so that only one run at a time writes there, on any store.

A run takes the lease by creating the next numbered `.claim` file, only if that is absent, and keeps renewing it. The
highest number holds. So of two runs that both find a lease expired only one takes over, and a holder that was paused
finds that its number is no longer the highest.

A check alone cannot stop a holder that is paused just after it. So every change to the output passes through the
holder's *fence*, a folder of its own beside those files, which the next holder removes before it does anything else. A
late rename or copy from there then fails.
"""

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
from pathlib import PurePosixPath
from typing import Any

import psutil

from partitioning.formats.layout import LOCK
from partitioning.io import BusyError, Folder, InputError, filesystem, for_each, is_local
from partitioning.io.storage import DRAFT, TOMBSTONE

_TOMBSTONE_FILE = "tombstone"
_CLAIM_NAMES = re.compile(r"[0-9]+\.claim")
# All else that a run keeps beside the claims.
_TOKEN_NAMES = re.compile(rf"({re.escape(DRAFT)})?[0-9a-f]{{32}}(\.renewal|\.probe)?")


def _machine() -> str:
    """Identifies the set of processes whose ids this one can see. Containers may share a host name, but not this."""
    if not os.path.exists("/proc/self/ns/pid"):
        return socket.gethostname()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}:{os.readlink('/proc/self/ns/pid')}"


def _died_here(claim: dict[str, Any]) -> bool:
    """Returns whether a lease's holder ran on this machine and is dead, so that nobody need wait for it to expire."""
    if claim["machine"] != _machine():
        return False
    try:
        return psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Lease:
    """A context manager that holds an output, or raises `BusyError`.

    All changes to the output go through its methods.
    """

    def __init__(self, out: Folder, seconds: float) -> None:
        self.out = out
        self.token = uuid.uuid4().hex
        self._folder = out / LOCK
        self._seconds = seconds
        self._fence = Folder(self._folder.url_of(self.token), staged=True)
        self._tombstone = TOMBSTONE + f'"{self.token}"}}'.encode()
        self._may_delete = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        before = self._claims()
        number = 1
        if before:
            self._refuse_if_held(before[-1])
            number = int(before[-1].removesuffix(".claim")) + 1
        self._name = f"{number:09}.claim"
        claim = {"token": self.token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        claim |= {"expires": time.time() + self._seconds}
        try:
            self._folder.create(self._name, json.dumps(claim).encode())
            self._fence.write(_TOMBSTONE_FILE, self._tombstone)
            earlier = set(self._folder.names()) - {self._name, self.token}  # before the check, so none is a later run's
            if self._held():
                for name in earlier:
                    if _CLAIM_NAMES.fullmatch(name) or _TOKEN_NAMES.fullmatch(name):
                        self._delete(name)
                self._renewer.start()
                return self
        except FileNotFoundError:  # another run removed our fence while we made it
            if self._held():
                raise
        except BaseException:
            self._release()
            raise
        self._release()
        raise BusyError(f"Another run has just locked {self.out}. Wait for it to end.")

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._released.set()
        self._renewer.join()
        if self._release() and isinstance(error, Exception) and not isinstance(error, BusyError):
            raise self._lost() from error  # whatever failed, that is the cause

    def check(self) -> None:
        """Raises `BusyError` if another run has taken over."""
        if not self._held():
            raise self._lost()

    def write(self, name: str, data: bytes) -> None:
        """Writes a file of the output, unless the lease is lost."""
        draft = uuid.uuid4().hex
        self._fence.write(draft, data)
        self._through_fence(draft, name)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())

    def copy(self, source: Folder, names: list[str], to: str = "") -> None:
        """Copies files to the output, or its folder `to`. The next holder must remove `source` too."""
        if not is_local(self.out.url):
            self.check()
            for_each(lambda name: source.copy(name, self.out / to), names)
            return
        draft = uuid.uuid4().hex
        for name in names:
            source.link(name, self._fence / draft)
            self._through_fence(f"{draft}/{name}", os.path.join(to, name))

    def swap_folder(self, source: Folder, names: list[str], to: str) -> bool:
        """Replaces the output's folder `to` by one of these files, atomically. Returns False on a store that cannot."""
        if is_local(self.out.url):
            draft = uuid.uuid4().hex
            for name in names:
                source.link(name, Folder(self._fence.url_of(draft)))
            self.remove(to)
            self._through_fence(draft, to)
        return is_local(self.out.url)

    def require_deleting(self) -> None:
        """Refuses a role that may write here but not delete, before it has withdrawn anything."""
        if not self._may_delete:
            probe = f"{self.token}.probe"
            self._folder.write(probe, b"probe")
            self._delete(probe)
            self._may_delete = True

    def remove(self, *names: str) -> None:
        """Removes files or folders of the output, and the folders that this empties, unless the lease is lost."""
        if not is_local(self.out.url):
            files = [f"{name}/{file}".rstrip("/") for name in names for file in (self.out / name).files()]
            if files:
                self.require_deleting()
                for_each(self._remove_remote, files)
            return
        for name in names:
            if not os.path.lexists(self.out.url_of(name)):
                continue
            self.check()
            away = uuid.uuid4().hex
            os.rename(self.out.url_of(name), self._fence.url_of(away))
            self._fence.remove(away)
            for parent in PurePosixPath(name).parents[:-1]:
                (self.out / str(parent)).remove_if_empty()

    def _remove_remote(self, name: str) -> None:
        """Deletes a file through the fence.

        S3 cannot rename, so a tombstone replaces the file, and only that is deleted.
        """
        self.check()
        fs, path = filesystem(self.out.url_of(name))
        if not fs.is_s3:  # other stores have only the check
            self.out.remove(name)
            return
        self._fence.copy(_TOMBSTONE_FILE, self.out, name)
        version = fs.info(path)["ETag"]
        if self.out.read(name) != self._tombstone:
            raise self._lost()
        fs.rm_file_if_match(path, version)

    def _delete(self, name: str) -> None:
        try:
            self._folder.remove(name)
        except PermissionError as error:
            raise InputError(
                f"Deleting was refused at {error.filename}. To replace, resume or add to {self.out}, sagepipe needs "
                "that right there. Grant it, or write somewhere else."
            ) from error

    def _through_fence(self, draft: str, name: str) -> None:
        """Moves a draft from the fence to the output, which fails if a later holder has removed the fence."""
        self.check()  # after the draft was written, which may have made a removed fence anew
        if is_local(self.out.url):
            target = self.out.url_of(name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(self._fence.url_of(draft), target)
        else:
            self._fence.copy(draft, self.out, name)

    def _lost(self) -> BusyError:
        return BusyError(
            f"Another run took over {self.out} while this one was silent for more than {self._seconds:g} s "
            "(--lock-seconds). This one publishes nothing."
        )

    def _release(self) -> bool:
        """Gives the lease up, and returns whether it had been lost already."""
        lost = False
        with contextlib.suppress(Exception):  # if the store is away, the claim expires by itself
            lost = not self._held()
            self._fence.remove()
            self._folder.remove(f"{self.token}.renewal")
            if self._claimed():
                self._folder.remove(self._name)
            self._folder.remove_if_empty()
        return lost

    def _claims(self) -> list[str]:
        return [name for name in self._folder.names() if _CLAIM_NAMES.fullmatch(name)]

    def _held(self) -> bool:
        return self._claims()[-1:] == [self._name] and self._claimed()

    def _claimed(self) -> bool:
        try:
            return bool(self._folder.read_json(self._name)["token"] == self.token)
        except (FileNotFoundError, ValueError):
            return False

    def _refuse_if_held(self, name: str) -> None:
        try:
            claim = self._folder.read_json(name)
        except (FileNotFoundError, ValueError):  # released just now, or its writer was killed
            return
        expires = claim["expires"]
        with contextlib.suppress(FileNotFoundError):
            expires = self._folder.read_json(f"{claim['token']}.renewal")
        if time.time() < expires and not _died_here(claim):
            raise BusyError(
                f"Another run has locked {self.out} (process {claim['pid']} on {claim['host']}). Wait for it to end; "
                f"if it has crashed, its lock expires in {expires - time.time():.0f} s."
            )

    def _renew(self) -> None:
        while not self._released.wait(min(self._seconds / 4, threading.TIMEOUT_MAX)):
            with contextlib.suppress(Exception):  # the store may be back by the next turn
                if self._held():
                    self._folder.write_json(f"{self.token}.renewal", time.time() + self._seconds)
