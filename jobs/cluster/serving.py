"""Runs an ASGI application as Ray Serve replicas."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray

from jobs.cluster import remote
from partitioning.io import InputError, SagepipeError

try:
    from ray import serve
except ImportError:
    raise InputError("--address needs sagepipe's extra 'ray-serve'. In a clone: pip install '.[ray-serve]'.") from None

_APPLICATION = "sagepipe"
_REPLICAS_NEED = ["torch", "fastapi", "prometheus_client"]
# A replica sheds its own load before it has this many. Beyond that, the proxy answers 503.
_ONGOING_REQUESTS = 128
_QUEUED_REQUESTS = 128


def replicated(make_app: Callable[[], Any], replicas: int) -> Any:
    """Returns a Serve application. Each replica calls `make_app`, and is ready when that returns."""
    call = remote.pickled(make_app, {})

    def build() -> Any:  # it travels by value, so that our packages are imported from the right place
        return call.open()()

    options = {
        "num_replicas": replicas,
        "max_ongoing_requests": _ONGOING_REQUESTS,
        "max_queued_requests": _QUEUED_REQUESTS,
        "logging_config": {"enable_access_log": False},
    }
    return serve.deployment(name=_APPLICATION, **options)(serve.ingress(build)()).bind()


@contextlib.contextmanager
def deployed(make_app: Callable[[], Any], replicas: int, host: str, port: int, urls: list[str]) -> Iterator[None]:
    """Runs the replicas on the connected cluster while the block runs. `urls` are folders that all must see."""
    remote.check_machines(_REPLICAS_NEED, urls, {})
    free_cpus = ray.available_resources().get("CPU", 0)
    if free_cpus < replicas:  # Serve would wait for ever
        raise InputError(f"--replicas {replicas} needs a CPU for each, and the cluster has {free_cpus:g} free.")
    if serve.status().applications:
        raise InputError(
            "Ray Serve already runs an application on this cluster, and has chosen its host and port. To run beside "
            "that, add sagepipe:ray_serve_app to its config. To remove it, run `serve shutdown`."
        )
    try:
        serve.shutdown()  # an idle instance would keep its own host and port
        serve.start(http_options={"host": host, "port": port})
        serve.run(replicated(make_app, replicas), name=_APPLICATION, route_prefix="/")
        yield
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise SagepipeError(f"Ray Serve could not start the replicas: {error}") from None
    finally:
        serve.shutdown()
