"""The settings that `tune` tries. It imports no torch."""

import random
from collections.abc import Iterator
from typing import Any

from pipeline.config.plan import RunPlan
from pipeline.config.recipes import RESIDUAL, Flags, fixed_settings, recipes_for

# A value that stands twice is drawn twice as often.
_COMMON: dict[str, list[Any]] = {"dim": [64, 128, 128, 256], "learning_rate": [0.001, 0.003, 0.01, 0.01, 0.02]}
_OF_LABELS: dict[str, list[Any]] = _COMMON | {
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
_RESIDUAL_SHARE = 0.75  # of the drawn trials with labels
_DRAWS = 20_000  # so that a small space ends


def candidates(plan: RunPlan) -> Iterator[Flags]:
    """Yields the flags of each trial: the recipes, and then random ones. No two come to the same settings."""
    seen = set()
    for flags in _with_repeats(plan):
        key = repr(plan.with_overrides(flags).settings)
        if key not in seen:
            seen.add(key)
            yield flags


def _with_repeats(plan: RunPlan) -> Iterator[Flags]:
    keeps_to_the_paper = "preset" in plan.request.given and plan.settings.preset == "paper"
    tries_recipes = plan.predicts and not keeps_to_the_paper
    yield from recipes_for(plan).values() if tries_recipes else [{}]

    space = _OF_OBJECTIVE.get(plan.objective, _OF_LABELS if plan.predicts else _COMMON)
    fixed = fixed_settings(plan)
    rng = random.Random(plan.settings.seed)
    drawn = set()
    for _ in range(_DRAWS):
        base = RESIDUAL if tries_recipes and rng.random() < _RESIDUAL_SHARE else {}
        values = base | {name: rng.choice(choices) for name, choices in space.items()}
        flags = {name: value for name, value in values.items() if name not in fixed}
        if repr(flags) not in drawn:  # which is far quicker to tell than whether the settings are the same
            drawn.add(repr(flags))
            yield flags
