"""A real S3 server, SeaweedFS, for as long as a test needs it. `make test` installs it where micromamba is at hand."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}
KEEPER = {"accessKey": "keeper-key", "secretKey": "keeper-secret"}  # a role that may not delete
_NO_DELETING = {
    "Effect": "Deny",
    "Principal": "arn:aws:iam::*:user/keeper",
    "Action": "s3:DeleteObject",
    "Resource": "arn:aws:s3:::lake/*",
}
_PORTS = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
_AWAIT = f"""
from partitioning.io.retry import RetryingFileSystem
import s3fs
fs = RetryingFileSystem(s3fs.S3FileSystem())
fs.exists("lake") or fs.mkdir("lake")
policy = {json.dumps({"Version": "2012-10-17", "Statement": [_NO_DELETING]})!r}
fs.call_s3("put_bucket_policy", Bucket="lake", Policy=policy)
fs.pipe_file("lake/ready", bytes(10_000))
"""


def _free_ports(count):
    """From below the range that the system gives to clients, so that they are still free at a restart."""
    ports = []
    while len(ports) < count:
        with socket.socket() as probe:
            if (port := random.SystemRandom().randrange(20_000, 30_000)) not in ports and probe.connect_ex(
                ("127.0.0.1", port)
            ):
                ports.append(port)
    return ports


class S3Server:
    """It has the bucket `lake`. `prefix` is what puts a command into the network namespace that has `ip`."""

    def __init__(self, folder, ip="127.0.0.1", prefix=()):
        weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
        if not weed:
            pytest.skip("SeaweedFS's `weed` is absent: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs")
        keys = dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))
        identities = [{"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}]
        identities.append({"name": "keeper", "credentials": [KEEPER], "actions": ["Read", "Write", "List"]})
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        flags = ports | {"dir": folder, "ip": ip, "s3.config": f"{folder}/s3.json", "s3.port.iceberg": 0}
        flags |= {"master.telemetry": "false", "master.electionTimeout": "1s", "master.volumeSizeLimitMB": 256}
        flags |= {"volume.max": 100, "volume.preStopSeconds": 0}
        flags |= {f"{server}.localSocket": f"{server}.sock" for server in ("s3", "filer")}
        self._command = [*prefix, weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        self._folder, self._prefix = folder, prefix
        self.environment = KEYS | {
            "AWS_ENDPOINT_URL": f"http://{ip}:{ports['s3.port']}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "*",
        }

    def start(self):
        with Path(self._folder, "log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        ready = subprocess.run(
            [*self._prefix, sys.executable, "-c", _AWAIT], env=os.environ | self.environment, capture_output=True
        )
        if ready.returncode:
            self.stop()
            pytest.fail(f"The S3 server did not start: {ready.stderr.decode()}")
        return self

    def __exit__(self, *_):
        self.stop()
