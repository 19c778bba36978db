"""Says in a reader's words what a model predicts, from which data, and what its metrics are."""

from collections.abc import Mapping

from partitioning.construct.linked_rows import table_names
from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.formats.manifest.targets import Question
from partitioning.formats.time_units import DAY
from partitioning.formats.types import RELATION, NodeType
from partitioning.schema.schema import ONLY_RELATION

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_METRICS = {
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "r2": "R²",
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "mrr": "mean reciprocal rank",
    "ndcg_at_20": "NDCG at 20",
    "total_error": "standard error of their difference",
    "total_ratio": "predicted total over actual",
}
_MEANINGS = {
    "roc_auc": "ROC AUC is the chance that a positive row outscores a negative one: 0.5 is a guess, and 1 is perfect.",
    "micro_f1": "With one class for each row, micro-F1 is the share of predictions that are right.",
    "r2": "R² is the share of the labels' variance that is explained: 0 is as good as their mean, and 1 is perfect.",
    "recall_at_20": "Recall at 20 is the share of someone's next items that were in their top 20.",
}
_BASELINES = {
    "trees": "boosted trees",
    "raw_features": "a linear model",
    "buy_again": '"buy again"',
    "item_cosine": '"linked together" (item cosine)',
    "mean": "the labels' mean",
    "random": "guessing",
    "popularity": '"most popular"',
    "degree": "choosing the nodes with the most edges",
}


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric.replace("_", " "))


def metric_meaning(metric: str) -> str:
    return _MEANINGS.get(metric, "")


def baseline_name(baseline: str) -> str:
    return _BASELINES.get(baseline, f'the baseline "{baseline.replace("_", " ")}"')


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def nodes_name(schema: TableSchema, node_type: NodeType) -> str:
    """Returns a plural, such as "customers" for a database's table, or "user nodes"."""
    if not schema.typed:
        return "nodes"
    return node_type if node_type.endswith("s") else f"{node_type} nodes"


def relation_name(name: str) -> str:
    """The only relation of a table of edges has a name that the user never gave it."""
    return "edges" if name in (RELATION, ONLY_RELATION) else name


def input_name(schema: TableSchema, column: str) -> str:
    """Spells out the name that `explain` gives an input, such as "edge.(count)" or "products.price"."""
    column = column.replace("(age of the last)", "(time since the last)")
    column = column.replace("(age of the first)", "(time since the first)")
    column = column.replace(" (shares, ", " (mix of values, ")
    table, _, name = column.partition(".")
    if schema.typed and table in schema.node_types and name:
        return f"{name} of nearby {nodes_name(schema, table)}"
    if table != "edge" or not name:
        return column
    edges = relation_name(next(iter(schema.relations)))  # with several, each has its own name in place of "edge"
    if name == "(count)":
        return f"number of {edges}"
    if name.endswith(" (age)"):
        return f"how recent the {edges} are, by '{name.removesuffix(' (age)')}'"
    return f"{name} of the {edges}"


def title(model: ModelManifest) -> str:
    nodes = nodes_name(model, model.target_type)
    if model.question:
        return f"{capitalised(model.question.name.replace('_', ' '))} of {nodes}"
    if model.predicts:
        return f"Predicting '{_label_column(model)}' of {_subjects(model)}"
    if model.objective == "link":
        return f"Recommendations for {nodes_name(model, model.shared_space[0])}"
    return f"Embeddings of {nodes}"


def question(model: ModelManifest) -> str:
    """Returns what the model predicts, in a sentence or two."""
    if not model.predicts:
        if model.objective != "link":
            return (
                "The model learns an embedding for each node, such that linked nodes are close. It uses no labels. "
                "Each test row is an edge that training did not see: it is positive, and a random pair is negative."
            )
        sources, destinations = (nodes_name(model, name) for name in model.shared_space)
        return (
            f"For each of the {sources}, the model lists the {destinations} that it is likeliest to be linked to next."
        )
    asked = model.question
    if asked:
        active = f" with {asked.events} in the last {asked.active}" if asked.active else ""
        sentence = f"For each of the {asked.entity}{active}, the model predicts {_label_in_words(asked)}"
        sentence += f" in the next {asked.horizon}."
    else:
        sentence = f"For each of the {_subjects(model)}, the model predicts the column '{_label_column(model)}'"
        horizon = model.target_split.horizon if model.target_split else None
        has_unit = model.timeline is not None and model.timeline.unit
        sentence += f", which looks {horizon / DAY:g} days ahead." if horizon and has_unit else "."
    if asked and model.positive_class is True:
        return f"{sentence} A score is the probability of that. A row where it came true is called positive."
    if model.positive_class is not None:
        return f"{sentence} A score is the probability of {model.positive_class!r}, which is called positive."
    if model.classes:
        return f"{sentence} That is {'any' if model.multilabel else 'one'} of {len(model.classes):,} classes."
    return f"{sentence} That is a number."


def _label_in_words(asked: Question) -> str:
    """The label is SQL. The commonest ones have words of their own."""
    known = {
        "count(*)=0": f"whether there will be no {asked.events}",
        "count(*)>0": f"whether there will be any {asked.events}",
        "count(*)": f"the number of its {asked.events}",
    }
    return known.get(asked.label.replace(" ", "").lower(), f"“{asked.label}” over its {asked.events}")


def _subjects(model: ModelManifest) -> str:
    if model.labelled_relation:
        name = relation_name(model.labelled_relation)
        return name if name == "edges" else f"rows of {name}"
    return nodes_name(model, model.target_type)


def _label_column(model: ModelManifest) -> str:
    if model.labelled_relation:
        return model.relations[model.labelled_relation].tables.edge_label_column or "label"
    return "label" if model.target_split else model.node_types[model.target_type].tables.label_column or "label"


def rows_of_edges(schema: TableSchema, relation: str, edges: int) -> int:
    """A graph stores an undirected edge twice."""
    return edges // 2 if schema.relations[relation].undirected else edges


def data(schema: TableSchema, nodes: Mapping[NodeType, int], rows: Mapping[str, int]) -> str:
    """Lists the sizes of the user's tables, given the number of each type's nodes and of each relation's rows."""
    parts = [f"{count:,} {nodes_name(schema, node_type)}" for node_type, count in nodes.items()]
    _, tables = table_names(schema)
    for name, count in rows.items():
        if name in tables:  # the others are a database's references, and no rows of its own
            parts.append(f"{count:,} edges" if relation_name(name) == "edges" else f"{count:,} rows of {name}")
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]
