"""The settings that `tune` tries. It imports no torch."""

import itertools
import random
from collections.abc import Collection, Iterator
from typing import Any

from pipeline.config.registry import TASKS

# A value that stands twice is drawn twice as often.
_COMMON: dict[str, list[Any]] = {"dim": [64, 128, 128, 256], "learning_rate": [0.001, 0.003, 0.01, 0.01, 0.02]}
_OF_LABELS: dict[str, list[Any]] = _COMMON | {
    "preset": ["strong", "strong", "strong", "paper"],
    "fanouts": [(25, 10), (25, 10), (25, 25), (50,), (10, 10, 10)],
    "dropout": [0.0, 0.1, 0.3, 0.5],
    "input_dropout": [0.0, 0.0, 0.2, 0.5],
    "weight_decay": [0.0, 0.01, 0.1, 1.0],
}
# For the objectives that have settings of their own.
_OF_OBJECTIVE: dict[str, dict[str, list[Any]]] = {
    "unsupervised": _COMMON
    | {"learning_rate": [0.0003, 0.001, 0.003], "temperature": [0.1, 0.2, 0.5], "walk_length": [1, 2, 5]},
    "link": _COMMON
    | {"temperature": [0.05, 0.08, 0.12, 0.2], "id_dropout": [0.1, 0.3, 0.5], "id_learning_rate": [0.01, 0.03, 0.1]},
}
_DRAWS = 20_000  # so that a small space ends


def candidates(objective: str, fixed: Collection[str], seed: int) -> Iterator[dict[str, Any]]:
    """Yields distinct sets of flags that leave those in `fixed` alone: none, any preset, and then random ones."""
    default_space = _OF_LABELS if TASKS[objective].from_labels else _COMMON
    space = {name: values for name, values in _OF_OBJECTIVE.get(objective, default_space).items() if name not in fixed}
    first: list[dict[str, Any]] = [{}]
    if "preset" in space:
        first.append({"preset": "strong"})
    rng = random.Random(seed)
    drawn = ({name: rng.choice(values) for name, values in space.items()} for _ in range(_DRAWS))
    seen = set()
    for flags in itertools.chain(first, drawn):
        if repr(flags) not in seen:
            seen.add(repr(flags))
            yield flags
