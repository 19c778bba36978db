"""Two hosts in network namespaces, and a link between them whose delay can be set. It needs root and iproute2.

Not every kernel has netem. So each host has a TUN device, and this process passes the packets between the two.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time

_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
_LARGEST_PACKET = 65535


class Link(contextlib.ExitStack):
    """`holders` are the ids of two processes, one in each namespace. A packet takes `delay` seconds each way."""

    def __init__(self) -> None:
        super().__init__()
        self.delay, self.holders, self._devices = 0.0, list[int](), list[int]()
        for number in (1, 2):
            command = "unshare", "--net", "sh", "-c", "echo; exec cat"  # it ends when its input is closed
            holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout and holder.stdout.readline()
            self.holders.append(holder.pid)
            (thread := threading.Thread(target=self._plug_in, args=(holder.pid, number))).start()
            thread.join()
        self._ended = threading.Event()
        (relay := threading.Thread(target=self._relay)).start()
        self.callback(relay.join)
        self.callback(self._ended.set)

    def _plug_in(self, holder: int, number: int) -> None:
        """Makes a host's device. It needs a thread of its own, which it leaves in that namespace."""
        enter(holder)
        self._devices.append(device := os.open("/dev/net/tun", os.O_RDWR))
        self.callback(os.close, device)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"tun0", _TUN_WITHOUT_HEADER))
        script = f"addr add 10.78.0.{number}/24 dev tun0\nlink set tun0 mtu {_LARGEST_PACKET} up\nlink set lo up"
        subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)

    def _relay(self) -> None:
        flying: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while not self._ended.is_set():
            wait = max(flying[0][0] - time.perf_counter(), 0) if flying else 0.1
            for device in select.select(self._devices, [], [], wait)[0]:
                other = sum(self._devices) - device
                flying.append((time.perf_counter() + self.delay, other, os.read(device, _LARGEST_PACKET)))
            while flying and flying[0][0] <= time.perf_counter():
                os.write(*flying.popleft()[1:])


def enter(holder: int) -> None:
    """Moves this thread, and those that it starts, to a host."""
    with open(f"/proc/{holder}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")


def become_host(holder: int) -> None:
    """The setup of a worker on that host."""
    enter(holder)
    os.environ["GLOO_SOCKET_IFNAME"] = "tun0"
