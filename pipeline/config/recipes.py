"""The recipes that --preset strong races, and that `tune` tries first. docs/better-models.md says what they do."""

from dataclasses import replace
from typing import Any

from partitioning.io import InputError
from pipeline.config.inheritance import SHAPE
from pipeline.config.pair_plan import degrees_would_leak
from pipeline.config.plan import RunPlan
from pipeline.config.resources import input_width
from pipeline.config.sizing import MAX_CODED_COLUMNS

Flags = dict[str, Any]
"""Some settings of `TrainSettings`, by name."""

DEFAULT = "default"
RESIDUAL: Flags = {
    "architecture": "residual",
    "dim": 64,
    "dropout": 0.3,
    "input_dropout": 0.3,
    "quantile_codes": 16,
    "degree_features": True,
    "schedule": "cosine",
    "learning_rate": 0.01,
    "weight_decay": 0.01,
}
RECIPES: dict[str, Flags] = {
    DEFAULT: {},
    # With many features, such as words, residual blocks learn the training nodes by heart.
    "wide": {"learning_rate": 0.002, "dropout": 0.5, "input_dropout": 0.5, "weight_decay": 0.01},
    "residual": RESIDUAL,
    # Small outer fanouts keep a step at about twice the cost of two layers.
    "deep": RESIDUAL | {"input_dropout": 0.0, "fanouts": (4, 5, 10)},
    "no-input-dropout": RESIDUAL | {"input_dropout": 0.0},
}
_WITHOUT_LABELS = (DEFAULT, "residual")


def fixed_settings(plan: RunPlan) -> set[str]:
    """Returns the names of the settings that no recipe and no trial may change."""
    fixed = set(plan.request.given)
    if plan.init_from:
        fixed.update(SHAPE)
    if plan.settings.relation_fanouts:
        fixed.add("fanouts")
    if degrees_would_leak(plan.graph, plan.targets):
        fixed.add("degree_features")
    return fixed


def recipes_for(plan: RunPlan) -> dict[str, Flags]:
    """Returns the flags of each recipe that suits a run, by name. The default is first, and then the most promising.

    A recipe is left out if it would be refused, or if the user's own flags make it the same as an earlier one.
    """
    names = list(RECIPES if plan.predicts else _WITHOUT_LABELS)
    if plan.predicts and not _has_wide_features(plan):
        names.remove("wide")
    fixed = fixed_settings(plan)
    if not plan.predicts:  # the embeddings are the product, so they keep their width
        fixed.add("dim")

    recipes = {}
    seen = []
    for name in names:
        flags = {setting: value for setting, value in RECIPES[name].items() if setting not in fixed}
        try:
            settings = plan.with_overrides(flags).settings
        except InputError:  # a third layer may reach a table that timed targets must not read
            continue
        if settings not in seen:
            seen.append(settings)
            recipes[name] = flags
    return recipes


def _has_wide_features(plan: RunPlan) -> bool:
    has_words = any(nodes.text_columns for nodes in plan.graph.node_sets.values())
    return has_words or input_width(plan.graph, replace(plan.settings, quantile_codes=0)) > MAX_CODED_COLUMNS


def raced_recipes(plan: RunPlan) -> dict[str, Flags]:
    """Returns the recipes that a run races. There are none unless --preset strong leaves at least two."""
    if plan.settings.preset != "strong":
        return {}
    recipes = recipes_for(plan)
    return recipes if len(recipes) > 1 else {}
