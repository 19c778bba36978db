"""What a worker refuses before it starts to train: settings that cannot run here, and models that would not fit."""

from partitioning.formats.graph import WEIGHT
from partitioning.io.errors import InputError
from partitioning.io.machine import machine_memory
from partitioning.io.progress import log
from pipeline.nn.model import Model, try_layer
from pipeline.settings import AGGREGATORS, resolve
from pipeline.stores.store import Seeds, Store
from pipeline.stores.worker import Worker
from pipeline.tasks.task import Task
from pipeline.training.spec import TrainSpec

# Of the weights: themselves, the gradient, two moments and the best so far, and four of those twice more while saving.
_COPIES_ON_HOST = {"cpu": 13, "cuda": 12}
_COPIES_OF_IDS = {"cpu": 2, "cuda": 1}  # the best so far are always on the host


def check_settings(worker: Worker, spec: TrainSpec) -> None:
    """Refuses a layer that cannot run here, or that would ignore the graph's edge weights."""
    graph = worker.graph
    settings = spec.settings
    workers = worker.group.size
    timed = graph.manifest.timed or (spec.targets and graph.manifest.timeline)
    weighted = any(WEIGHT in edge_set.attributes for edge_set in graph.edge_sets.values())
    if (layer := try_layer(settings, worker.device)).depends_on_order and timed:
        raise InputError(
            f"--aggregator {settings.aggregator} reads neighbours in a random order, which does not go with the times "
            f"of {graph.folder}. Use another, such as mean."
        )
    if not layer.takes_edge_weights and weighted:
        able = ", ".join(name for name in AGGREGATORS if resolve(AGGREGATORS, name).takes_edge_weights)
        chosen = f"--layer {settings.layer}" if settings.layer else f"--aggregator {settings.aggregator}"
        raise InputError(
            f"{chosen} cannot honour the edge weights of {graph.folder}. Use one of the aggregators {able}, or a layer "
            "whose `forward` takes `edge_weight`, or partition without --weight-column."
        )
    if not settings.batch_size_per_worker and settings.batch_size < 128 * workers > 256:
        log.info("A worker's share of a batch is small. --batch-size-per-worker 512 would use them better.")


def check_memory(worker: Worker, spec: TrainSpec, in_feats: int) -> None:
    """Refuses a model that could not be trained here, before the kernel would end the process for it."""
    settings, graph = spec.settings, spec.graph
    matrices = 1 if settings.layer or settings.aggregator == "gcn" else 2  # of a layer, at the least
    weights = matrices * len(graph.edge_sets) * settings.dim * (in_feats + settings.dim * (len(settings.fanouts) - 1))
    if (needed := 4 * weights * _COPIES_ON_HOST[worker.device.type]) > (memory := machine_memory()):
        raise InputError(
            f"The model has {weights:,} weights or more. With Adam's moments and a checkpoint, training needs "
            f"{needed / 1e9:.1f} GB, and this machine allows {memory / 1e9:.1f} GB. Lower --dim, or use fewer layers."
        )
    values = sum(spec.id_dim(name) * max(map(len, book.spans)) for name, book in worker.books.items())
    if (needed := 4 * values * _COPIES_OF_IDS[worker.device.type]) > memory:
        raise InputError(
            f"A worker's learned id vectors need {needed / 1e9:.1f} GB, and this machine allows {memory / 1e9:.1f} GB. "
            "Add --workers on more machines, lower --id-dim, or give --id-embeddings off."
        )


def check_batches(
    worker: Worker, model: Model, store: Store, seeds: Seeds, batch_size: int, task: Task | None = None
) -> None:
    """Refuses batches that would not fit in memory: those of a `task`'s training, or else of validation."""
