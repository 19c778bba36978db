"""Whether a model can be used on a graph, from their manifests alone."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.manifest import fingerprint
from partitioning.settings import flag
from partitioning.storage import Folder
from partitioning.tables.columns import listed
from pipeline.settings import TrainSettings

_SHAPE: tuple[str, ...] = ("aggregator", "fanouts", "dim", "lstm_dim", "degree_features", "feature_transform")


def check_fit(graph: Graph, folder: Folder, model: dict[str, Any]) -> None:
    found, wanted = _reading(graph.manifest), _reading(model)
    differences = [
        f"the graph has {found[name]}, and the model was trained with {wanted[name]} ({name})"
        for name in found
        if found[name].casefold() != wanted[name].casefold()
    ]
    ours, theirs = _names_of_positions(graph.manifest), _names_of_positions(model)
    differences += [
        f"column {position} was '{theirs[position]}' in training, and is '{ours[position]}' in the graph"
        for position in ours.keys() & theirs.keys()
        if ours[position].casefold() != theirs[position].casefold()
    ]
    if differences:
        raise InputError(
            f"The model {folder} does not fit the graph {graph.folder}: {'; '.join(differences)}. "
            "Partition the tables as the model's were, or train a model on this graph."
        )


def check_layer_named(layer: str | None, folder: Folder, model: dict[str, Any]) -> None:
    """Importing a module runs it. So a model's class is imported only if the user names it too."""
    needed = model["settings"].get("layer")
    if needed is None and layer is not None:
        raise InputError(f"The model {folder} was not made with --layer. Leave that flag out.")
    if layer != needed:
        raise InputError(
            f"The model {folder} was made with the layer {needed!r}, whose code would run. If you trust it, name it "
            "again with --layer (in Python, layer=)." + f" You named {layer!r}." * bool(layer)
        )


def continuing(settings: TrainSettings, named: Collection[str], folder: Folder, model: dict[str, Any]) -> TrainSettings:
    """`settings`, with the shape of the model that they go on from, but for those that the user `named`."""
    before, inherited = TrainSettings(**model["settings"]), {}
    shape = _SHAPE
    if before.layer:
        check_layer_named(settings.layer, folder, model)
        shape += ("layer_options",)
    elif settings.layer:  # a class may go on from one of our aggregators, if their tensors agree
        shape = tuple(name for name in shape if name != "aggregator")
    for name in shape:
        given, needed = getattr(settings, name), getattr(before, name)
        if name not in named:
            inherited[name] = needed
        elif len(given) != len(needed) if name == "fanouts" else given != needed:
            raise InputError(f"--init-from {folder} has {flag(name)} {needed}, not {given}. Leave that flag out.")
    return replace(settings, **inherited)


def _names_of_positions(manifest: dict[str, Any]) -> dict[str, str]:
    """The names of those features that were given by their positions."""
    tables, names = manifest["tables"], manifest.get("column_names") or {"nodes": []}
    features = {*tables["feature_columns"], *tables["categorical_columns"]}
    return {position: name for table in names["nodes"] for position, name in table.items() if position in features}


def _reading(manifest: dict[str, Any]) -> dict[str, str]:
    tables, widths = manifest["tables"], manifest["feature_widths"]
    columns = [f"{name}[{width}]" for name, width in zip(tables["feature_columns"], widths, strict=True)]
    digest = f" (a list whose hash is {fingerprint(str(columns).casefold())[:6]})" * (len(columns) > 20)
    categories = ", ".join(sorted(tables["categorical_columns"], key=str.casefold))
    return {
        "--feature-columns": f"{sum(widths)} features from {listed(columns, 20)}{digest}" if widths else "no features",
        "--categorical-columns": f"the categories {categories}" if categories else "no categories",
        "--directed": "directed edges" if tables["directed"] else "undirected edges",
        "--weight-column": f"weights from '{tables['weight_column']}'" if tables["weight_column"] else "no weights",
    }
