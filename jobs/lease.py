"""One run at a time for each output, on any store: a lease that its holder must keep renewing.

Claims are numbered files, each created only if it is absent, and the highest holds. So of two runs that both find a
claim expired only one takes over, and a holder that was paused finds that its claim is no longer the highest.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from partitioning.errors import BusyError
from partitioning.storage import Folder, is_local

LOCK = "_lock"


def _machine() -> str:
    """Names the processes whose ids we can see. Containers may share a host name, but not these."""
    if not os.path.exists("/proc/self/ns/pid"):
        return socket.gethostname()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}:{os.readlink('/proc/self/ns/pid')}"


def _died_here(claim: dict[str, Any]) -> bool:
    if claim["machine"] != _machine():
        return False
    try:
        return psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Lease:
    def __init__(self, out: Folder, seconds: float) -> None:
        self._out, self._folder, self._seconds = out, out / LOCK, seconds
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        before = self._claims()
        if before:
            self._refuse_if_held(before[-1])
        self._name = f"{int(before[-1].split('.')[0]) + 1 if before else 1:09}.claim"
        claim = {"token": self._token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        claim |= {"expires": time.time() + self._seconds}
        self._folder.create(self._name, json.dumps(claim).encode())
        if not self._held():
            raise BusyError(f"Another run has just taken {self._out}. Wait for it to end.")
        for name in self._folder.names():
            if name != self._name:
                self._folder.remove(name)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # if the store is away, the claim expires by itself
            if self._held():
                self._folder.remove(f"{self._token}.renewal")
                self._folder.remove(self._name)
                if is_local(self._folder.url):
                    os.rmdir(self._folder.url)

    def check(self) -> None:
        """Call this just before anything is published or removed."""
        if not self._held():
            raise BusyError(
                f"Another run took over {self._out} while this one was silent for more than {self._seconds:g} s "
                "(--lock-seconds). This one publishes nothing."
            )

    def replace(self, name: str, data: bytes | None) -> None:
        """Writes or removes a file of the output, unless the lease is lost.

        On a local disk, the file is renamed from the lock's folder, which a run that takes over empties. So not even
        a pause just after the check lets it through.
        """
        draft, fenced = f"{self._token}.draft", data is not None and is_local(self._out.url)
        if fenced:
            self._folder.write(draft, data)
        self.check()
        if fenced:
            os.replace(f"{self._folder}/{draft}", f"{self._out}/{name}")
        elif data is None:
            self._out.remove(name)
        else:
            self._out.write(name, data)

    def _claims(self) -> list[str]:
        return [name for name in self._folder.names() if name.endswith(".claim")]

    def _held(self) -> bool:
        try:
            return self._claims()[-1:] == [self._name] and self._folder.read_json(self._name)["token"] == self._token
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
                f"Another run holds {self._out} (process {claim['pid']} on {claim['host']}). Wait for it to end; if "
                f"it is dead, its hold expires in {expires - time.time():.0f} s."
            )

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 4):
            with contextlib.suppress(Exception):  # the store may be back by the next turn
                if self._held():
                    self._folder.write_json(f"{self._token}.renewal", time.time() + self._seconds)
