"""Connects to Ray: to the user's cluster, or to a private one on this machine that ends with the job."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partitioning.io import InputError, SagepipeError, log
from partitioning.io.machine import environment

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
COMMAND_FILE = "command.json"  # a submitted job's words, since those that Ray shows lack their URLs' secrets
SUBMISSION_VARIABLE = "SAGEPIPE_SUBMISSION"  # JSON for a submitted job: its first line, deadline and local paths
_OBJECT_STORE_BYTES = 200 << 20  # only small messages go through it
_CONNECT_SECONDS = 30


def already_connected() -> bool:
    """Returns whether the calling program has called `ray.init` itself."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise SagepipeError(
            "More than one worker needs Ray: pip install 'ray[default,train]', or use --workers 1."
        ) from None
    return ray


def _logging(verbose: bool) -> dict[str, Any]:
    return {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.CRITICAL}


@functools.cache
def _token() -> str:
    """Returns the private cluster's auth token.

    There is one for the process, because Ray remembers the first that it sees.
    """
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


@contextlib.contextmanager
def private_cluster(cpus: int, verbose: bool, gpus: int = 0) -> Iterator[dict[str, str]]:
    """Runs a cluster on loopback that makes no request to the network.

    Yields the variables that its workers must set.
    """
    log.info("Starting Ray on this machine.")
    home = str(Path.home())
    with (
        environment(
            **NO_REPORTS,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=_token(),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
            NCCL_SOCKET_IFNAME="lo",
        ),
        # Not $TMPDIR, which may be too long a path for Ray's sockets.
        tempfile.TemporaryDirectory(prefix="sagepipe-", dir="/tmp", ignore_cleanup_errors=True) as scratch,
    ):
        ray = import_ray()
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # for a program that imported Ray before it called us
        # With this file in its home, a head does not ask the clouds' metadata addresses where it is.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with environment(HOME=scratch), contextlib.redirect_stdout(sys.stderr):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=scratch,
                    **_logging(verbose),
                )
            yield {"HOME": home}
        finally:
            ray.shutdown()


def _knock(head: str | None) -> None:
    """Raises if nothing listens at HOST:PORT. Ray itself would keep trying for a quarter of an hour."""
    if head is None:  # Ray's address "local", which starts a head
        return
    host, _, port = head.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"nothing answers at {head} ({error}). Check the address with `ray status`.") from None


@contextlib.contextmanager
def attached(address: str, verbose: bool) -> Iterator[dict[str, str]]:
    """Joins the running cluster at `address` while the block runs."""
    if "://" in address:
        raise InputError(
            f"--address {address}: give the head's HOST:PORT, or auto, from a machine of the cluster. "
            "From elsewhere, use `sagepipe submit`."
        )
    with environment(**NO_REPORTS):
        ray = import_ray()
        try:
            _knock(ray._private.services.canonicalize_bootstrap_address(address))
            ray.init(address=address, **_logging(verbose))
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield {}
        finally:
            ray.shutdown()
