"""The settings of a whole training run or embedding job: all that a plan is made from, beside the graph."""

from collections.abc import Iterable
from typing import Any

from partitioning.io import Location, Settings, setting
from partitioning.io.settings import Frame, Names
from pipeline.config.settings import LayerSettings, PrecisionSettings, ThresholdSettings, TrainSettings, WorkerSettings


class RunSettings(WorkerSettings, ThresholdSettings, TrainSettings):
    """The settings of a training run."""

    checkpoint_seconds: float = setting(
        "Within an epoch, checkpoint this often. Each epoch ends with one.", default=300, low=0
    )
    init_from: Location | None = setting(
        "Go on from this model's weights, with its shape, classes and threshold.", default=None, metavar="MODEL"
    )
    targets: Location | Frame | None = setting(
        "A table of id, time, label and perhaps split. Each row sees only the edges before its time. With "
        "--relation, it has src and dst in place of id.",
        default=None,
        metavar="TABLE",
    )
    horizon: str | None = setting(
        "How far the targets' labels look ahead, such as '30 days', or 0. The splits get gaps that wide.",
        default=None,
        metavar="TIME",
    )
    static: Names = setting(
        "With --targets, the node types and relations without times that never change, or all.",
        default=(),
        metavar="A,B",
    )
    report: bool = setting("Write report.html, and fit baselines for it.", default=True)
    cuda_graph: bool = setting("On a GPU, replay each step as one CUDA graph.", default=True)


class InferenceSettings(WorkerSettings, ThresholdSettings, PrecisionSettings, LayerSettings):
    """The settings of embedding a graph."""

    predictions: bool = setting(
        "Add each node's predicted label and probabilities, or number. With labels on edges, write each edge's.",
        default=False,
    )
    at: str | float | None = setting(
        "Embed as of this time, from the edges before it. [default: after the last; for a night, its date]",
        default=None,
        metavar="TIME",
    )


class SelectionSettings(Settings):
    """Which rows `embed` writes, if not one for every node, and in which space."""

    only: Location | tuple[str | int, ...] | Iterable[Any] | Frame | None = setting(
        "Just these nodes: a,b,c, or a table of ids, or a .txt of one a line.", default=None, metavar="IDS"
    )
    type: str | None = setting("In a typed graph, the type of those nodes.", default=None, metavar="NAME")
    types: Names | None = setting(
        "In a typed graph, write only these types. [default: all]", default=None, metavar="A,B"
    )
    targets: Location | Frame | None = setting(
        "A table of id and time, or of src, dst and time. Writes a row for each of its rows, as of that time, with "
        "any prediction.",
        default=None,
        metavar="TABLE",
    )
    align_to: Location | None = setting(
        "Rotate them into the space of this root of `nightly`.", default=None, metavar="ROOT"
    )
