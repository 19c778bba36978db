"""What stands before the application: the token, the limit on a body, the shedding of load, and the metrics."""

import asyncio
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import URL, Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobs.serve.settings import TOKEN_VARIABLE, is_loopback

MAX_BODY_BYTES = 4 << 20
_SMALL_BODY_BYTES = 128
_SECONDS_FOR_A_BODY = 10
_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
T = TypeVar("T")


class RefusedError(Exception):
    """Ends a request with a status and a message."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.response = JSONResponse({"error": message}, status, headers)


class Lane:
    """Runs one kind of request on some threads, and refuses those that would have to wait behind too many others."""

    def __init__(self, threads: int, most_requests: int) -> None:
        # One node's matrices are too small to share among torch's threads.
        self._threads = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
        self._most_requests = most_requests
        self.requests = 0  # only the event loop changes it

    async def run(self, request: Request, look_up: Callable[[bytes], T | None], answer: Callable[[bytes], T]) -> T:
        """Reads the request's body, and returns `answer` of that, unless `look_up` has it at hand."""
        if self.requests >= self._most_requests:
            raise RefusedError(503, "The server is busy. Try again.", {"Retry-After": "1"})
        self.requests += 1
        try:
            body = await _read_body(request)
            found = look_up(body) if len(body) < _SMALL_BODY_BYTES else None  # which costs less than waking a thread
            if found is not None:
                return found
            return await asyncio.get_running_loop().run_in_executor(self._threads, answer, body)
        finally:
            self.requests -= 1


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise RefusedError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer rows.")
    except (TimeoutError, ClientDisconnect):
        raise RefusedError(408, f"The body did not arrive within {_SECONDS_FOR_A_BODY} seconds.") from None
    return bytes(body)


class Guard:
    """An ASGI middleware that checks who asks, and counts the answers."""

    def __init__(self, app: ASGIApp, token: str | None, paths: set[str], registry: CollectorRegistry) -> None:
        self._app = app
        self._token = token
        self._paths = paths
        self._requests = Counter("sagepipe_requests", "Answered requests.", ["path", "status"], registry=registry)
        self._seconds = Histogram(
            "sagepipe_request_seconds", "The time to answer.", ["path"], buckets=_BUCKETS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        path = scope["path"] if scope["path"] in self._paths else "other"  # or each typo would be a series
        status = 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            refusal = None if path == "/healthz" else self._refusal(scope)
            answer: Any = refusal.response if refusal else self._app
            await answer(scope, receive, send_and_note)
        finally:
            self._requests.labels(path, status).inc()
            self._seconds.labels(path).observe(time.perf_counter() - started)

    def _refusal(self, scope: Scope) -> RefusedError | None:
        if self._token:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._token.encode()):
                return None
            message = f"The header `Authorization` must be 'Bearer ' and then the server's {TOKEN_VARIABLE}."
            return RefusedError(401, message, {"WWW-Authenticate": "Bearer"})
        # A web page can make a browser ask a local port under the page's own name, so `Host` counts too.
        client, _ = scope.get("client") or ("", 0)
        if is_loopback(client) and is_loopback(URL(scope=scope).hostname or ""):
            return None
        return RefusedError(403, f"Without {TOKEN_VARIABLE}, the caller and the header `Host` must be loopback.")
