"""What a worker refuses before it trains: settings that cannot run here, and models or batches that would not fit."""

from dataclasses import replace

import torch

from partitioning.formats.graph import Graph
from partitioning.io.errors import InputError
from partitioning.io.progress import log
from pipeline.config.refusals import has_edge_weights, samples_in_time
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.settings import TrainSettings
from pipeline.config.sizing import IDLE_BYTES, allowed_memory, describe_allowed, room
from pipeline.config.train_spec import TrainSpec
from pipeline.nn.dgl_layer import count_layer_weights
from pipeline.nn.footprint import Footprint, fanout_flags
from pipeline.nn.graphsage import new_layer, try_layer
from pipeline.nn.layer import InFeats, Layer
from pipeline.nn.model import Model
from pipeline.sampling.batches import Batches
from pipeline.stores import Seeds, Store
from pipeline.stores.worker import Worker
from pipeline.tasks.subsets import take_evenly
from pipeline.tasks.task import Task

# Of the weights: themselves, the gradient, two moments and the best so far, and four of those twice more while saving.
_COPIES_ON_HOST = {"cpu": 13, "cuda": 12}
_COPIES_IN_A_STEP = 6  # the first five of those, and the gradient's parts before they are joined
_COPIES_OF_IDS = {"cpu": 2, "cuda": 1}  # the best so far are always on the host
_TRIED_SEEDS = 256  # small batches differ more from each other, so several are tried
_MOST_TRIED_BATCHES = 8
_SMALL_SHARE = 128  # of a batch, in seeds for each worker


def check_settings(worker: Worker, spec: TrainSpec) -> None:
    """Refuses a layer that cannot run on this worker. The driver may not have had its code."""
    settings = spec.settings
    check_layer(spec.graph, settings, spec.targets is not None, worker.device, worker.settings.memory_gb)
    workers = worker.group.size
    if not settings.batch_size_per_worker and workers > 2 and settings.batch_size < _SMALL_SHARE * workers:
        log.info("A worker's share of a batch is small. --batch-size-per-worker 512 would use the workers better.")


def check_layer(
    graph: Graph, settings: TrainSettings, has_targets: bool, device: torch.device, memory_gb: float | None
) -> None:
    """Builds a small layer, and refuses one that is faulty, too large for this machine, or unfit for the graph."""
    check_model_size(graph, settings, 1, device, memory_gb)  # before even one layer is built
    check_layer_fits(try_layer(settings, device), graph, settings, has_targets)


def check_layer_fits(layer: Layer | type[Layer], graph: Graph, settings: TrainSettings, has_targets: bool) -> None:
    """Refuses a layer that would ignore the graph's edge weights, or whose order does not go with its times."""
    if layer.depends_on_order and samples_in_time(graph, has_targets):
        raise InputError(
            f"--aggregator {settings.aggregator} reads neighbours in a random order, which does not go with the times "
            f"of {graph.folder}. Use another, such as mean."
        )
    if not layer.takes_edge_weights and has_edge_weights(graph):
        able = ", ".join(name for name in AGGREGATORS if resolve(AGGREGATORS, name).takes_edge_weights)
        chosen = f"--layer {settings.layer}" if settings.layer else f"--aggregator {settings.aggregator}"
        raise InputError(
            f"{chosen} cannot use the edge weights of {graph.folder}. Use one of the aggregators {able}, or a layer "
            "whose `forward` takes `edge_weight`, or partition without --weight-column."
        )


def check_memory(worker: Worker, spec: TrainSpec, in_feats: int) -> None:
    """Refuses a model that could not be trained here, before the kernel would end the process for it."""
    narrowest_ids = min(spec.id_dim(name) for name in spec.graph.node_sets)
    check_model_size(spec.graph, spec.settings, max(in_feats, narrowest_ids), worker.device, worker.settings.memory_gb)
    values = sum(spec.id_dim(name) * max(map(len, book.spans)) for name, book in worker.books.items())
    needed = 4 * values * _COPIES_OF_IDS[worker.device.type]
    if needed > room(allowed_memory(worker.settings.memory_gb)):
        allowed = describe_allowed(worker.settings.memory_gb)
        raise InputError(
            f"With a worker's learned id vectors, training needs {_gb(IDLE_BYTES + needed)}, and {allowed}. "
            "Add --workers on more machines, lower --id-dim, or give --id-embeddings off."
        )


def check_model_size(
    graph: Graph, settings: TrainSettings, in_feats: int, device: torch.device, memory_gb: float | None
) -> None:
    """Refuses layers whose weights could not be trained on this machine. It counts them without allocating them."""

    def layer_weights(width: int) -> int:
        if settings.layer:
            return count_layer_weights(InFeats(width, width), settings)
        with torch.device("meta"):
            return sum(weight.numel() for weight in new_layer(InFeats(width, width), settings).parameters())

    per_edge_type = layer_weights(max(in_feats, 1)) + (len(settings.fanouts) - 1) * layer_weights(settings.dim)
    _check_weights(settings, len(graph.edge_sets) * per_edge_type, device, memory_gb)


def _check_weights(settings: TrainSettings, weights: int, device: torch.device, memory_gb: float | None) -> None:
    needed = 4 * weights * _COPIES_ON_HOST[device.type]
    if needed > room(allowed_memory(memory_gb)):
        allowed = describe_allowed(memory_gb)
        raise InputError(
            f"The model has {weights:,} weights or more. With Adam's moments and a checkpoint, training needs "
            f"{_gb(IDLE_BYTES + needed)}, and {allowed}. Lower {' or '.join(_width_flags(settings))}, or use "
            "fewer layers, which --fanouts sets."
        )


def check_batches(
    worker: Worker, model: Model, store: Store, seeds: Seeds, batch_size: int, task: Task | None = None
) -> None:
    """Refuses batches that would not fit in memory: those of a `task`'s training, or else of validation. A collective.

    It samples a batch of evenly spaced seeds, and stops as soon as that has grown too large. A GPU needs no such
    check, since running out of its memory is an error that we can explain, and not the end of the process.
    """
    settings = model.layers.settings
    weights = sum(weight.numel() for weight in model.parameters())
    _check_weights(settings, weights, worker.device, worker.settings.memory_gb)
    batch_size = min(batch_size, worker.group.total(len(seeds)))
    if worker.device.type != "cpu" or not batch_size:
        return
    id_bytes = sum(table.vectors.nbytes for table in model.id_tables.values())
    taken = 4 * weights * _COPIES_IN_A_STEP + id_bytes * _COPIES_OF_IDS["cpu"]
    own_seeds = -(-batch_size // worker.group.size)
    loss_bytes = task.objective.loss_bytes(own_seeds, batch_size, settings.dim) if task else 0
    limit = min(worker.group.all_gather_int(int(room(worker.memory, taken)))) - loss_bytes
    if limit < 0:
        raise _too_large(worker, settings, task, f"The loss of a batch of {batch_size:,} seeds", taken + loss_bytes)
    loader = replace(model.layers.loader(store), nodes_to_embed=task.objective.nodes_to_embed if task else None)
    num_batches = min(max(_TRIED_SEEDS // batch_size, 1), _MOST_TRIED_BATCHES)
    chosen = take_evenly(torch.arange(len(seeds)), num_batches * batch_size, worker.group)
    batches = Batches(store, seeds[chosen], batch_size, ("footprint",), shuffle=False)
    for step in range(len(batches)):
        footprint = Footprint(model, loader, "training" if task else "inference", limit)
        if footprint.measure(batches[step], worker.group) is None:
            places = worker.group.total(footprint.places)
            problem = (
                f"With {fanout_flags(model)}, a {'training' if task else 'validation'} batch of {batch_size:,} seeds "
                f"samples about {places:,} neighbours or more. That"
            )
            needed = taken + loss_bytes + max(worker.group.all_gather_int(footprint.bytes))
            raise _too_large(worker, settings, task, problem, needed, "--fanouts")


def _too_large(
    worker: Worker, settings: TrainSettings, task: Task | None, problem: str, needed: float, *flags: str
) -> InputError:
    """Returns the refusal of a batch. `flags` are those to lower, beside the ones that size every batch."""
    to_lower = [*flags]
    if settings.batch_size_per_worker:
        to_lower.append(f"--batch-size-per-worker ({settings.batch_size_per_worker})")
    else:
        to_lower.append(f"--batch-size ({settings.batch_size})")
    if task and task.objective.draws_negatives:
        to_lower.append(f"--negatives ({settings.negatives})")
    to_lower += _width_flags(settings)
    allowed = describe_allowed(worker.settings.memory_gb)
    if 2 * worker.memory <= allowed_memory(worker.settings.memory_gb):
        allowed += " for all workers on a machine"
    return InputError(
        f"{problem} needs at least {_gb(IDLE_BYTES + needed)} on a worker, and {allowed}. "
        f"Lower {', '.join(to_lower[:-1])} or {to_lower[-1]}."
    )


def _width_flags(settings: TrainSettings) -> list[str]:
    flags = ["--dim"]
    if settings.aggregator == "lstm":
        flags.append("--lstm-dim")
    if settings.id_dim:
        flags.append("--id-dim")
    if settings.layer_options:
        flags.append("the sizes in --layer-options")
    return flags


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
