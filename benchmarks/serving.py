"""python -m benchmarks.serving OUT [--sales SALES] [--requests 100000]

Times a real `sagepipe serve` over loopback, with the client on the same cores. OUT is what `sagepipe run` wrote for a
graph without types or times. The peer is DGL with the same weights, in this process and so without the cost of HTTP.
Then so many requests are sent, one in twenty about a new node, and the server's memory is read at each quarter.

With --sales, OUT is from a question of retail's schema, and SALES is its table of order lines. That has no peer.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch

import sagepipe
from benchmarks.measure import ROOT, machine
from benchmarks.tables import table
from partitioning.formats.graph import Edges, Graph
from partitioning.io import Folder

NEW_EDGES = 10
CLIENTS = 8
_TIMED = 1000
_PEER_SECONDS = 10


@contextlib.contextmanager
def server(*flags: object) -> Iterator[tuple[int, psutil.Process]]:
    """Yields the port and the process of a server that is ready."""
    command = [sys.executable, "-m", "sagepipe", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=ROOT) as child:
        try:
            assert child.stderr
            ports = (re.search(r"Serving at \S+:(\d+)", line) for line in child.stderr)
            yield int(next(filter(None, ports))[1]), psutil.Process(child.pid)
        finally:
            child.terminate()


def ask(port: int, path: str, bodies: list[bytes]) -> list[float]:
    """Sends one request after another on one connection, and returns the seconds that each took."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    seconds = []
    for body in bodies:
        started = time.perf_counter()
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
        seconds.append(time.perf_counter() - started)
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {answer!r}")
    return seconds


def timed_row(name: str, port: int, path: str, bodies: list[bytes]) -> list[str]:
    ask(port, path, bodies[:20])
    milliseconds = 1000 * np.array(ask(port, path, bodies))
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda first: ask(port, path, bodies[first::CLIENTS]), range(CLIENTS)))
    rate = len(bodies) / (time.perf_counter() - started)
    return [name, f"{np.median(milliseconds):.1f} ms", f"{np.quantile(milliseconds, 0.99):.1f} ms", f"{rate:,.0f}"]


def request_bodies(graph: Graph) -> tuple[list[bytes], list[bytes]]:
    """Returns requests about a known node, and about a new one with edges to nodes that are drawn uniformly."""
    random = np.random.default_rng(0)
    ids = graph.nodes.read_column("id").to_numpy()
    features = graph.nodes.read_features(0)
    known = [{"ids": [node_id]} for node_id in random.choice(ids, _TIMED).tolist()]
    new = []
    for row in random.integers(len(features), size=_TIMED):
        edges = [{"src": -1, "dst": other} for other in random.choice(ids, NEW_EDGES).tolist()]
        new.append({"nodes": [{"id": -1, "features": features[row].tolist()}], "edges": edges})
    return [json.dumps(body).encode() for body in known], [json.dumps(body).encode() for body in new]


def timed_request_bodies(sales: Path) -> tuple[list[bytes], list[bytes]]:
    """Does the same for retail, on the day after its end. The new customer has the lines of someone's order."""
    random = np.random.default_rng(0)
    lines = pd.read_parquet(sales).dropna(subset="CustomerID")
    at = lines["InvoiceDate"].max() + pd.Timedelta(days=1)
    customers = random.choice(lines["CustomerID"].unique(), _TIMED)
    known = [{"ids": [int(customer)], "at": at.isoformat()} for customer in customers]
    lines = lines.assign(CustomerID=-1, InvoiceDate=(at - pd.Timedelta(hours=1)).isoformat())
    new = []
    for first in random.integers(len(lines) - NEW_EDGES, size=_TIMED):
        edges = {"sales": lines[first : first + NEW_EDGES].to_dict("records")}
        new.append({"ids": [-1], "at": at.isoformat(), "edges": edges})
    return [json.dumps(body).encode() for body in known], [json.dumps(body).encode() for body in new]


def peer_rows(out: Path, graph: Graph) -> list[list[str]]:
    """Times DGL on a known node: with all its neighbours as we read them, and with the sample of training."""
    dgl = sagepipe.import_dgl()
    edges = Edges.joined([piece for shard in graph.edges.shards for piece in graph.edges.read(shard)])
    num_nodes = graph.nodes.num_nodes
    indptr = torch.from_numpy(edges.dst.searchsorted(np.arange(num_nodes + 1, dtype=edges.dst.dtype))).int()
    csc = (indptr, torch.from_numpy(edges.src), indptr[:0])
    whole = dgl.graph(("csc", csc), num_nodes=num_nodes, idtype=torch.int32).formats("csc")
    features = torch.from_numpy(np.concatenate([graph.nodes.read_features(shard) for shard in graph.nodes.shards]))
    module = sagepipe.load_model(out / "model").to_dgl()
    rows = []
    for name, fanouts in {"DGL, all neighbours": [-1, -1], "DGL, a sample of (25, 10)": [25, 10]}.items():
        sampler = dgl.dataloading.NeighborSampler(fanouts, fused=False)  # the fused one crashes on a single seed

        @torch.no_grad()
        def embed(node: int, sampler: Any = sampler) -> None:
            inputs, _, blocks = sampler.sample(whole, torch.tensor([node], dtype=torch.int32))
            module(blocks, features[inputs.long()])

        milliseconds = 1000 * np.array(_time_calls(embed, num_nodes))
        median = f"{np.median(milliseconds):.1f} ms"
        rows.append([name, median, f"{np.quantile(milliseconds, 0.99):.1f} ms", f"{1000 / milliseconds.mean():,.0f}"])
    return rows


def _time_calls(embed: Callable[[int], None], num_nodes: int) -> list[float]:
    embed(0)
    seconds: list[float] = []
    for node in np.random.default_rng(0).integers(num_nodes, size=_TIMED).tolist():
        started = time.perf_counter()
        embed(node)
        seconds.append(time.perf_counter() - started)
        if sum(seconds) > _PEER_SECONDS:
            break
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sales", type=Path)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    graph = Graph.open(Folder(args.out / "graph"))
    known, new = timed_request_bodies(args.sales) if args.sales else request_bodies(graph)
    started = time.perf_counter()
    with server("--graph", args.out / "graph", "--model", args.out / "model") as (port, process):
        print(f"{machine()}. The server was ready in {time.perf_counter() - started:.0f} s.")
        rows = [
            timed_row("a known id", port, "/v1/predict", known),
            timed_row(f"a new node with {NEW_EDGES} edges", port, "/v1/predict", new),
        ]
        resident = [process.memory_info().rss]
        mixed = itertools.cycle([*known, *new[: len(known) // 19]])
        for _ in range(4):
            ask(port, "/v1/predict", list(itertools.islice(mixed, args.requests // 4)))
            resident.append(process.memory_info().rss)
    if not args.sales:
        rows += peer_rows(args.out, graph)
    print(table(["request", "median", "99th percentile", "a second"], rows))
    sizes = ", ".join(f"{size / 2**20:,.0f}" for size in resident)
    print(f"Resident MiB before {args.requests:,} more requests, and after each quarter of them: {sizes}.")


if __name__ == "__main__":
    main()
