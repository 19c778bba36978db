"""The FastAPI application: four questions about nodes, the server's health, its metrics, and a page on how to ask."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import pydantic_core
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException

from jobs.serve import bodies
from jobs.serve.docs_page import docs_page
from jobs.serve.guard import Guard, Lane, RefusedError
from jobs.serve.watcher import Watcher
from partitioning.io import InputError
from pipeline.serving import request as requests
from pipeline.serving.served import ServedGraph

MOST_REQUESTS = 64  # that are being read, wait, or are being answered
MOST_EXPLANATIONS = 4
_FindRows = Callable[[ServedGraph, requests.Request, Any], list[dict[str, Any]] | None]


class _Endpoint(NamedTuple):
    summary: str
    body: type[bodies.Body]
    most_ids: int
    rows: _FindRows
    look_up: _FindRows = lambda *_: None


_ENDPOINTS = {
    "/v1/predict": _Endpoint(
        "Each id's embedding, and any prediction",
        bodies.Body,
        bodies.MAX_IDS,
        lambda served, request, _: served.predict(request).to_pylist(),
        lambda served, request, _: served.look_up(request),
    ),
    "/v1/explain": _Endpoint(
        "The k features and neighbours that account most for each prediction",
        bodies.ExplainBody,
        bodies.MAX_EXPLAINED_IDS,
        lambda served, request, body: served.explain(request, body.k),
    ),
    "/v1/recommend": _Endpoint(
        "Each id's top k items",
        bodies.ListBody,
        bodies.MAX_LISTED_IDS,
        lambda served, request, body: served.recommend(request, body.k),
    ),
    "/v1/similar": _Endpoint(
        "The k nodes whose embeddings are nearest to each id's",
        bodies.ListBody,
        bodies.MAX_LISTED_IDS,
        lambda served, request, body: served.similar(request, body.k),
    ),
}


def make_app(watcher: Watcher, token: str | None) -> FastAPI:
    """Returns the application. With a `token`, every request but that for /healthz must give it."""

    @contextlib.asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        watcher.start()
        yield
        watcher.stop()

    # FastAPI's own pages would load their scripts from another host.
    app = FastAPI(title="sagepipe", version="1", lifespan=lifespan, docs_url=None, redoc_url=None)
    # An explanation takes far longer than any other answer, so those wait apart.
    quick = Lane(threads=2, most_requests=MOST_REQUESTS)
    slow = Lane(threads=1, most_requests=MOST_EXPLANATIONS)
    for path, endpoint in _ENDPOINTS.items():
        _add_question(app, path, endpoint, slow if endpoint.body is bodies.ExplainBody else quick, watcher)
    registry = _gauges(watcher, [quick, slow])

    @app.get("/healthz", summary="The night that is served, and its age")
    async def healthz() -> dict[str, Any]:
        age = watcher.age_seconds()
        status = "behind" if watcher.is_behind else "ok"
        return {"status": status, "night": watcher.current.night, "age_seconds": None if age is None else round(age)}

    @app.get("/metrics", summary="Metrics for Prometheus")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        return HTMLResponse(docs_page(app.openapi(), watcher.current.served))

    @app.exception_handler(RefusedError)
    async def refused(_request: Request, error: RefusedError) -> Response:
        return error.response

    @app.exception_handler(HTTPException)
    async def not_routed(_request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. POST to one of {', '.join(_ENDPOINTS)}, or see /docs."
        return JSONResponse({"error": message}, error.status_code, error.headers)

    app.add_middleware(Guard, token=token, paths={*_ENDPOINTS, "/healthz", "/metrics", "/docs"}, registry=registry)
    return app


def _add_question(app: FastAPI, path: str, endpoint: _Endpoint, lane: Lane, watcher: Watcher) -> None:
    def respond(find_rows: _FindRows, data: bytes) -> bytes | None:
        served, night, _ = watcher.current
        try:
            body = bodies.parse(endpoint.body, data)
            rows = find_rows(served, body.as_request(served.spec.graph.manifest, endpoint.most_ids), body)
        except InputError as error:
            raise RefusedError(422, str(error)) from None
        return None if rows is None else pydantic_core.to_json({"night": night, "rows": rows}, inf_nan_mode="null")

    look_up = functools.partial(respond, endpoint.look_up)
    answer = functools.partial(respond, endpoint.rows)

    async def ask(request: Request) -> Response:
        return Response(await lane.run(request, look_up, answer), media_type="application/json")

    content = {"application/json": {"schema": endpoint.body.model_json_schema()}}
    schema = {"requestBody": {"required": True, "content": content}}
    app.post(path, name=path.rpartition("/")[2], summary=endpoint.summary, openapi_extra=schema)(ask)


def _gauges(watcher: Watcher, lanes: list[Lane]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    gauges: list[tuple[str, str, Callable[[], float]]] = [
        ("night_age_seconds", "The time since the night's date began.", lambda: watcher.age_seconds() or math.nan),
        ("behind", "1 if the root or its latest night cannot be read.", lambda: watcher.is_behind),
        ("requests_in_progress", "Requests that are under way.", lambda: sum(lane.requests for lane in lanes)),
    ]
    for name, about, read in gauges:
        Gauge(f"sagepipe_{name}", about, registry=registry).set_function(read)
    return registry
