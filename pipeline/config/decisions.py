"""Lists the decisions that --dry-run prints for each command, with reasons. The hardware's are from `resources.py`."""

from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.time_units import DAY
from partitioning.tables.pairs import EdgeRows, PairTargets
from pipeline.config import refusals, resources
from pipeline.config.embed_spec import EmbedSpec
from pipeline.config.origins import Origin
from pipeline.config.plan import RunPlan
from pipeline.config.recipes import raced_recipes
from pipeline.config.resources import Decision, Hardware
from pipeline.config.run_settings import InferenceSettings
from pipeline.config.settings import TrainSettings


def training_decisions(plan: RunPlan, hardware: Hardware) -> dict[str, Decision]:
    """Also refuses a --sampler that this hardware rules out."""
    request = plan.request
    settings = plan.settings
    useful_gpus = plan.useful_gpus(hardware.memory) if hardware.memory else None
    workers = resources.decide_workers(hardware, useful_gpus)
    capacity = resources.capacity_for(plan.graph, settings, request, hardware, workers.value)
    store = resources.decide_store(request.store, capacity.graph, workers.value, hardware.memory)
    ruled_out = refusals.dgl_ruled_out(plan.graph, plan.targets, store.value)
    refusals.check_sampler(settings.sampler, ruled_out)
    # Each worker holds its own nodes' vectors, and the best epoch's.
    id_bytes = 2 * resources.id_vector_bytes(plan.graph, plan.id_dims) / capacity.workers
    return {
        "objective": _objective(plan),
        "metric": _metric(plan),
        **_recipes(plan),
        "id_vectors": _id_vectors(plan),
        "clock": _clock(plan),
        "device": resources.decide_device(request.device, hardware),
        "workers": workers,
        "store": store,
        "sampler": resources.decide_sampler(settings.sampler, ruled_out, hardware),
        "train_memory_gb": resources.decide_memory(capacity.train_memory + id_bytes, capacity),
    }


def embedding_decisions(
    request: InferenceSettings, graph: Graph, settings: TrainSettings, hardware: Hardware, rows: int
) -> dict[str, Decision]:
    """`settings` are the model's, and `rows` the number that is written."""
    useful_gpus = resources.useful_embedding_gpus(graph, settings, rows, hardware.memory) if hardware.memory else None
    workers = resources.decide_workers(hardware, useful_gpus)
    capacity = resources.capacity_for(graph, settings, request, hardware, workers.value)
    memory = resources.decide_memory(capacity.embed_memory, capacity)
    if capacity.spills:
        memory = Decision(memory.value, f"{memory.reason}. The layers spill to the cache's disk")
    sampler = Decision("none", "inference reads every neighbour")
    if graph.manifest.timed or settings.aggregator == "lstm":
        sampler = Decision("keyed", "inference takes as many neighbours as training did, and the same ones each time")
    return {
        "device": resources.decide_device(request.device, hardware),
        "workers": workers,
        "sampler": sampler,
        "embed_memory_gb": memory,
    }


def run_decisions(plan: RunPlan, request: InferenceSettings, hardware: Hardware) -> dict[str, Decision]:
    """Returns those of training, and of embedding the same graph afterwards."""
    graph = plan.graph
    embedding = embedding_decisions(request, graph, plan.settings, hardware, graph.manifest.nodes)
    if request.at is not None and graph.manifest.timeline:
        time = Decision(str(request.at), "--at asks for it")
    elif graph.manifest.timeline and not isinstance(graph, GraphOutline):
        time = time_decision(graph, graph.manifest.timeline.end, "the graph's end")
    else:
        time = time_decision(graph, None, "the graph's end")
    return training_decisions(plan, hardware) | {"embed_memory_gb": embedding["embed_memory_gb"], "embed_as_of": time}


def selection_decisions(spec: EmbedSpec, at_is_given: bool) -> dict[str, Decision]:
    """Says which rows an embedding job writes, and as of when."""
    rows = sum(spec.rows_written(name) for name in spec.types)
    columns = "embeddings and predictions" if spec.predictions else "embeddings"
    if spec.graph.typed:
        columns += f" of {', '.join(spec.types)}"
    if spec.targets and spec.targets.timed:
        time = Decision("each row's time", "its table gives it" if spec.pairs else "--targets gives it")
    else:
        time = time_decision(spec.graph, spec.at, "--at asks for it" if at_is_given else "the graph's end")
    return {"rows": Decision(rows, columns), "embed_as_of": time}


def model_decision(model: ModelManifest) -> Decision:
    layers = len(model.settings["fanouts"])
    kind = model.layer or model.settings["aggregator"]
    return Decision(model.fingerprint[:8], f"{model.objective}; {kind}, {layers} deep and {model.settings['dim']} wide")


def time_decision(graph: Graph, at: float | None, reason: str) -> Decision:
    """Says as of when a graph is embedded. `at` is None if it has no times, or if its end is not yet known."""
    timeline = graph.manifest.timeline
    if not timeline:
        return Decision("any time", "the graph has no times")
    return Decision(None if at is None else timeline.show(at), reason)


def known_after_partition(graph: Graph, plan: RunPlan | None = None) -> list[str]:
    """Lists what the outline of a graph leaves open, also for any `plan` to train on it."""
    if not isinstance(graph, GraphOutline):
        return []
    unknown = ["the counts of nodes and edges, and so the memory. Those above are estimated from the tables' rows"]
    if graph.manifest.timeline:
        unknown.append("the first and last time, and the unit of times that are plain numbers")
    if not plan:
        return unknown
    if plan.origins["batch_size"] == Origin.LINK:
        unknown.append("--batch-size, which goes by the number of edges")
    if raced_recipes(plan) and plan.predicts:
        unknown.append("whether the recipe for wide features is raced, since categories count towards the width")
    if len(plan.target_types) > 1:
        unknown.append("which type the ids of --targets are of, and so all that --static must name")
    return unknown


def _objective(plan: RunPlan) -> Decision:
    origin = plan.origins["objective"]
    if isinstance(plan.targets, PairTargets):
        reason = f"the pairs of {plan.targets.table.url} have labels"
    elif origin == Origin.TARGETS:
        reason = "--targets has labels"
    elif origin == Origin.INIT_FROM:
        reason = "the model of --init-from has it"
    elif plan.settings.objective:
        reason = "--objective asks for it"
    elif plan.predicts:
        reason = "the graph has labels"
    elif plan.settings.relation and plan.objective == "link":
        reason = "--relation is given"
    else:
        reason = "the graph has no labels"
    if plan.head:
        reason += f"; the task is {plan.head}"
    return Decision(plan.objective, reason)


def _metric(plan: RunPlan) -> Decision:
    if plan.settings.metric:
        return Decision(plan.settings.metric, "it picks the best epoch")
    labels = refusals.find_labels(plan.settings, plan.objective, plan.graph, plan.targets)
    possible = refusals.possible_metrics(plan.settings, plan.objective, plan.head, plan.graph, labels)
    if plan.head == "classification" and "average_precision" in possible:
        return Decision("average_precision", "it picks the best epoch; with more than two classes, micro_f1 does")
    return Decision(possible[0] if possible else None, "the objective's default picks the best epoch")


def _recipes(plan: RunPlan) -> dict[str, Decision]:
    """Lists the recipes of a race, if there is one."""
    recipes = raced_recipes(plan)
    if not recipes:
        return {}
    reason = "they race on validation in this order, while the time lasts; the rest of this plan is the default's"
    return {"recipes": Decision(recipes, reason)}


def _id_vectors(plan: RunPlan) -> Decision:
    widths = {name: width for name, width in plan.id_dims.items() if width}
    if plan.init_from:
        reason = "as in the model of --init-from"
    elif plan.settings.id_embeddings != "auto":
        reason = f"--id-embeddings is {plan.settings.id_embeddings}"
    elif plan.targets and not plan.targets.timed:
        reason = "for pairs without times, the types without features have them"
    elif plan.targets:
        reason = "they would show earlier targets their future"
    else:
        reason = "by default, a typed graph's types without features have them"
    return Decision(widths, reason)


def _clock(plan: RunPlan) -> Decision:
    manifest = plan.graph.manifest
    timeline = manifest.timeline
    if plan.targets and plan.targets.timed:
        rows = "edge" if isinstance(plan.targets, EdgeRows) else "row of --targets"
        reason = f"each {rows} sees only what came before it"
        horizon = plan.targets.horizon
        # An outline knows no unit of plain numbers.
        if horizon is not None and plan.targets.timeline.kind != "number":
            reason += f", and its label looks {horizon / DAY:g} days ahead"
    elif not timeline:
        return Decision("none", "the graph has no times")
    elif plan.objective == "link" and plan.graph.predicted(plan.settings.relation).timed:
        reason = "each edge is predicted from those before it"
    else:
        reason = "training sees the graph as of its end"
    if not timeline:
        return Decision("the targets' times", reason)
    if isinstance(plan.graph, GraphOutline):
        return Decision(None, reason)
    return Decision(f"{timeline.show(timeline.earliest)} to {timeline.show(timeline.latest)}", reason)
