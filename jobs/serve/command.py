"""`sagepipe serve`: answers HTTP requests about single nodes, until it is stopped."""

import contextlib
import functools
import importlib.util
import signal
import socket
import sys
import threading
from dataclasses import replace
from typing import Any

from jobs.common import Result, job
from jobs.serve.settings import ServeRequest, read_token
from partitioning.io import Folder, InputError, log

_SECONDS_TO_FINISH = 10  # for the requests that are under way when the server is stopped


@job(ServeRequest)
def serve(request: ServeRequest) -> Result:
    """Answer HTTP requests for scores, reasons and recommendations, including for new nodes.

    Examples:
      sagepipe serve --root nights
      sagepipe serve --graph out/graph --model out/model --port 8080
      sagepipe serve --root s3://my-bucket/nights --address auto --replicas 4 --host 0.0.0.0
    """
    if request.replicas > 1 and not request.address:
        raise InputError("--replicas needs a Ray cluster. Give its --address, or start several servers.")
    if not all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn", "prometheus_client")):
        raise InputError("`serve` needs sagepipe's extra 'serve'. In a clone: pip install '.[serve]'.")
    token = read_token(request.host)
    request.plan()  # which refuses a wrong path at once
    return _serve_on_ray(request, token) if request.address else _serve_here(request, token)


def ray_serve_app(args: dict[str, Any]) -> Any:
    """Returns the application for a Ray Serve config, or a KubeRay RayService, whose `args` are the flags of `serve`.

    Such a config decides the host, so SAGEPIPE_TOKEN must be set wherever the replicas run.
    """
    from jobs.cluster.serving import replicated

    request = ServeRequest(**{name.replace("-", "_"): value for name, value in args.items()})
    return replicated(functools.partial(_app_with_own_token, request), request.replicas)


def _app_with_own_token(request: ServeRequest) -> Any:
    return _app(request, read_token("of a Ray Serve config"))


def _app(request: ServeRequest, token: str | None) -> Any:
    from jobs.serve.app import make_app
    from jobs.serve.watcher import Watcher

    return make_app(Watcher(request), token)


def _serve_here(request: ServeRequest, token: str | None) -> Result:
    import uvicorn

    with _bound_socket(request.host, request.port) as listener:  # before the graph is loaded, which may take minutes
        url = _url(request.host, listener.getsockname()[1])
        config = uvicorn.Config(
            _app(request, token),
            log_level="info" if request.verbose else "error",
            access_log=request.verbose,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        listener.listen(config.backlog)
        log.info("Serving at %s. Its /docs page has an example.", url)
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    return {"url": url}


def _bound_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"Cannot listen on {_url(host, port)}: {error.strerror}. Check --host and --port.") from None
    return listener


def _serve_on_ray(request: ServeRequest, token: str | None) -> Result:
    from jobs.cluster.connect import attached

    if not request.port:
        raise InputError("Ray Serve cannot choose a free port. Give --port.")
    paths = {name: getattr(request, name) for name in ("root", "graph", "model")}
    urls: dict[str, Any] = {name: Folder(path).url for name, path in paths.items() if path}
    make_app = functools.partial(_app, replace(request, **urls), token)
    with contextlib.redirect_stdout(sys.stderr), attached(str(request.address), request.verbose):
        from jobs.cluster.serving import deployed

        if threading.current_thread() is threading.main_thread():  # Ray's own handler would leave the replicas running
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with deployed(make_app, request.replicas, request.host, request.port, list(urls.values())):
            url = _url(request.host, request.port)
            log.info("Serving at %s, from %d replicas. Its /docs page has an example.", url, request.replicas)
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
    return {"url": url}


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
