"""Several hosts on one machine. Each has its own network namespace, name and home, and none has a way out."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.graphs import ROOT


def wait_for(condition, what, seconds=300, pause=0.05, progress=lambda: None):
    """Gives up only when `progress()` has been the same for `seconds`, so that a slow machine may take its time."""
    seen, since = progress(), time.monotonic()
    while not (found := condition()):
        if time.monotonic() - since > seconds:
            assert seen != (seen := progress()), f"{what} did not happen, and nothing has moved for {seconds} s"
            since = time.monotonic()
        time.sleep(pause)
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Host:
    def __init__(self, network, name, ip):
        self.model, self.ip, home = network, ip, network.home
        # With this file in its home, a Ray head does not ask the clouds' metadata addresses where it is.
        script = f"hostname {name}; mount -t tmpfs none {home}; echo '{{}}' > {home}/ray_bootstrap_config.yaml"
        # As on Debian and Ubuntu, the host's name resolves to an address that no other host can reach.
        script += (
            f"; printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' > {home}/hosts; mount --bind {home}/hosts /etc/hosts"
        )
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-ec", f"{script}; ip link set lo up; echo; exec sleep 1d"],
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.pid, self._namespace = self._holder.pid, os.readlink(f"/proc/{self._holder.pid}/ns/net")
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wdns={home}"]

    def configure(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start(self, *command, env=None, **options):
        environment = os.environ | self.model.environment | (env or {})
        return subprocess.Popen([*self.prefix, *map(str, command)], env=environment, text=True, **options)

    def run(self, *command, env=None):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.start(*command, env=env, stdout=stdout, stderr=stderr)
            wait_for(lambda: process.poll() is not None, command, progress=lambda: (stdout.tell(), stderr.tell()))
            texts = [(file.seek(0), file.read())[1] for file in (stdout, stderr)]
        return subprocess.CompletedProcess(command, process.returncode, *texts)

    def start_ray(self, cpus):
        head = self.model.head
        role = [f"--address={head.ip}:6379"]
        if self is head:
            role = ["--head", "--port=6379", f"--dashboard-host={self.ip}", f"--temp-dir={self.model.home}"]
        sizes = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=100000000"]
        started = self.run("ray", "start", *role, f"--node-ip-address={self.ip}", *sizes)
        assert started.returncode == 0, started.stdout + started.stderr

    def processes(self, title=""):
        """Those in this host's namespace, where only we have started any."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace
                if inside and " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return found

    def crash(self):
        wait_for(lambda: kill(alive := self.processes()) or not alive, "the end of a host's processes")

    def close(self):
        self.crash()
        self._holder.kill()
        self._holder.communicate()


class Network(contextlib.ExitStack):
    """A laptop, which has the switch, and `count` hosts, of which the first is Ray's head."""

    def __init__(self, count):
        super().__init__()
        tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        if not tools or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("network namespaces need root, util-linux and iproute2")
        self.home = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for Ray's sockets
        self.environment = {
            "HOME": self.home,
            "XDG_CACHE_HOME": f"{self.home}/cache",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "*",
            "RAY_worker_niceness": "0",  # or whatever else runs on this machine starves them
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        self.laptop = self._host("laptop", "10.77.0.1")
        self.laptop.configure("link add eth0 type bridge", "addr add 10.77.0.1/24 dev eth0", "link set eth0 up")
        self.hosts = [self._host(f"host{number}", f"10.77.0.{10 + number}") for number in range(count)]
        for number, host in enumerate(self.hosts):
            cable = f"link add to{number} type veth peer name eth0 netns {host.pid}"
            self.laptop.configure(cable, f"link set to{number} master eth0 up")
            host.configure(f"addr add {host.ip}/24 dev eth0", "link set eth0 up")

    @property
    def head(self):
        return self.hosts[0]

    def _host(self, name, ip):
        self.callback((host := Host(self, name, ip)).close)
        return host
