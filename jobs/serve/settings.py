"""The settings of a server, and its token."""

import ipaddress
import os

from jobs.commands.explain import SourceSettings
from jobs.common import JobSettings
from partitioning.io import InputError, setting

TOKEN_VARIABLE = "SAGEPIPE_TOKEN"


class ServeRequest(JobSettings, SourceSettings):
    host: str = setting(
        f"Listen on this address. Any but loopback needs ${TOKEN_VARIABLE}.", default="127.0.0.1", metavar="HOST"
    )
    port: int = setting("Listen on this port. 0 takes a free one.", default=8000, low=0, high=65_535)
    address: str | None = setting(
        "Run as Ray Serve replicas on this cluster: HOST:PORT or auto.", default=None, metavar="ADDRESS"
    )
    replicas: int = setting(
        "With --address, the number of replicas. Each keeps the whole graph in memory.", default=1, low=1, high=1024
    )
    poll_seconds: float = setting("Seconds between checks for a new night.", default=10, low=0.01, high=86_400)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_source()


def read_token(host: str) -> str | None:
    """Returns the token that callers must give. Refuses to do without one on a host that other machines can reach."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise InputError(
            f"On the host {host}, other machines could read every node's scores. Set {TOKEN_VARIABLE} to a long "
            "random text, which callers then give as a bearer token."
        )
    return token or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
