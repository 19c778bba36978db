"""Two forms of the step that keep a GPU busy, and the choice among the three."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from partitioning.progress import log
from pipeline.device import has_bfloat16, runtime
from pipeline.settings import TrainSettings
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.store import Store
from pipeline.training.objective import Objective
from pipeline.training.step import Learner, Loaded, Step

Action = Callable[[], None]
_MOST_UNROLLED_BYTES = 1 << 30
_WARM_UPS = 3


def record_cuda_graph(action: Action) -> Action:
    """A function that launches all of `action`'s kernels again, on the same memory, in one call."""
    main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(main)
    with torch.cuda.stream(side):  # which also brings the main stream back if the capture fails
        for _ in range(_WARM_UPS):  # Triton compiles and cuBLAS sets itself up, as neither may while captured
            action()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            action()
    main.wait_stream(side)
    return graph.replay


class CapturedStep(Step):
    """No shape depends on the sample and nothing waits for the host, so the step is recorded once and replayed.

    A short batch is padded with seeds that weigh nothing. The all-reduce stays outside, between two recordings.
    """

    def __init__(self, *parts: Any, batch_size: int, record: Callable[[Action], Action] = record_cuda_graph) -> None:
        super().__init__(*parts)
        share, device = -(-batch_size // self.learner.group.size), self.store.device
        self._seeds = torch.zeros(share, dtype=torch.int64, device=device)
        self._weights, self._key = torch.zeros(share, device=device), self._seeds.new_zeros(())
        self._sizes, self._record = (0, 0), record

    def __call__(self, batch: Tensor, key: int) -> None:
        if not self.replays:
            return super().__call__(batch, key)
        seeds = self.store.share(batch)
        self._seeds[: len(seeds)] = seeds
        self._key.fill_(key)
        if self._sizes != (len(seeds), len(batch)):
            self._sizes = len(seeds), len(batch)
            self._weights.zero_()[: len(seeds)].fill_(1 / len(batch))
        differentiate, update = self.replays
        differentiate()
        self.learner.synchronise()
        return update()

    def differentiate_fixed(self) -> None:
        self.differentiate(self.load(self._seeds, self._weights, self._key, replace(self.recipe, fixed_shapes=True)))

    @functools.cached_property
    def replays(self) -> tuple[Action, Action] | None:
        before = {name: tensor.clone() for name, tensor in self.learner.state.items()}
        try:
            return self._record(self.differentiate_fixed), self._record(self.learner.update)
        except RuntimeError as error:
            log.warning("The step could not be captured in a CUDA graph, and runs without one. torch said: %s", error)
            return None
        finally:
            self.learner.restore(before)


class StagedStep(Step):
    """For features in host memory: a batch is read and copied on a side stream, while the one before it computes."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._runtime = runtime(self.store.device)
        self._side, self._computed = self._runtime.Stream(), self._runtime.Event()
        self._computing: Loaded | None = None  # held, or the side stream would reuse its memory too soon

    def __call__(self, batch: Tensor, key: int) -> None:
        with self._runtime.stream(self._side):
            loaded = self.load_share(batch, key)
        self._computed.synchronize()
        self._runtime.current_stream().wait_stream(self._side)
        self._computing = loaded
        self.learn(loaded)
        self._computed.record()


def choose_step(learner: Learner, objective: Objective, store: Store, sampler: str, settings: TrainSettings) -> Step:
    network, workers = learner.network, learner.group.size
    recipe = network.recipe(store.max_degree)
    parts = learner, objective, store, recipe, settings.precision == "auto" and has_bfloat16(store.device)
    if store.table.on_host:
        return StagedStep(*parts)
    if store.device.type != "cuda":
        return Step(*parts)
    rows = settings.batch_size / workers * math.prod(1 + fanout for fanout in recipe.fanouts[1:])
    needs = {
        "--aggregator mean or gcn": recipe.means_suffice,
        "--sampler keyed": sampler == "keyed",
        "--store replicated": isinstance(store, ReplicatedStore),
        "a loss that needs no other worker's batch": workers == 1 or not objective.collective,
        "a smaller batch or fanouts": 4 * rows * max(store.table.rows.shape[1], network.dim) <= _MOST_UNROLLED_BYTES,
    }
    if lacking := [need for need, met in needs.items() if not met]:
        log.info("The step runs without a CUDA graph, which would need %s.", " and ".join(lacking))
        return Step(*parts)
    return CapturedStep(*parts, batch_size=settings.batch_size)
