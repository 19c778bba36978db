"""The settings of a whole training run or embedding job: all that a plan is made from, beside the graph."""

from collections.abc import Iterable
from typing import Any

from partitioning.io import Location, Settings, setting
from partitioning.io.settings import Frame, Names
from pipeline.config.settings import LayerSettings, PrecisionSettings, ThresholdSettings, TrainSettings, WorkerSettings


class RunSettings(WorkerSettings, ThresholdSettings, TrainSettings):
    """The settings of a training run."""

    checkpoint_seconds: float = setting(
        "Seconds between checkpoints within an epoch. One is also saved at the end of each epoch.", default=300, low=0
    )
    init_from: Location | None = setting(
        "Continue training from this model. Its architecture, classes and threshold are kept.",
        default=None,
        metavar="MODEL",
    )
    targets: Location | Frame | None = setting(
        "A table of labels with times: the columns id, time, label and optionally split. Each row sees only the edges "
        "before its time. With --relation, it has src and dst in place of id.",
        default=None,
        metavar="TABLE",
    )
    horizon: str | None = setting(
        "How far ahead the labels in --targets look, such as '30 days', or 0 if they are known at once. Gaps of this "
        "length between the splits prevent leakage.",
        default=None,
        metavar="TIME",
    )
    static: Names = setting(
        "With --targets: confirm that these node types and relations, which have no time column, never change. Give "
        "their names, or all.",
        default=(),
        metavar="A,B",
    )
    report: bool = setting("Write report.html, and fit the baseline models that it compares with.", default=True)
    cuda_graph: bool = setting(
        "On a GPU, capture the training step as a CUDA graph and replay it, which is faster.", default=True
    )


class InferenceSettings(WorkerSettings, ThresholdSettings, PrecisionSettings, LayerSettings):
    """The settings of embedding a graph."""

    predictions: bool = setting(
        "Also write each node's prediction: a class with probabilities, or a number. If the labels are on edges, "
        "write each edge's.",
        default=False,
    )
    at: str | float | None = setting(
        "Embed as of this time, using only earlier edges. [default: after the last edge; for `nightly`, the start of "
        "--date]",
        default=None,
        metavar="TIME",
    )


class SelectionSettings(Settings):
    """Which rows `embed` writes, if not one for every node, and in which space."""

    only: Location | tuple[str | int, ...] | Iterable[Any] | Frame | None = setting(
        "Embed only these nodes: ids such as a,b,c, or a table of ids, or a .txt file with one id on each line.",
        default=None,
        metavar="IDS",
    )
    type: str | None = setting(
        "In a graph with node types, the type of the ids in --only or --targets.", default=None, metavar="NAME"
    )
    types: Names | None = setting(
        "In a graph with node types, write only these types. [default: all]", default=None, metavar="A,B"
    )
    targets: Location | Frame | None = setting(
        "A table with the columns id and time, or src, dst and time. Each row gets one output row, computed as of its "
        "time, with the prediction if the model makes one.",
        default=None,
        metavar="TABLE",
    )
    align_to: Location | None = setting(
        "The --root folder of `nightly`. The embeddings are rotated so that they can be compared with those published "
        "there.",
        default=None,
        metavar="ROOT",
    )
