"""The plan of a training run, which the driver makes before any work.

`plan_run` resolves every default, and refuses all that the settings and the manifests show to be wrong. It reads no
rows but some labels, and imports no torch.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.time_units import DAY
from partitioning.formats.types import NodeType
from partitioning.io import Folder, InputError, fingerprint
from partitioning.tables.pairs import PairTargets
from partitioning.tables.targets import Targets, answers_a_question
from pipeline.config import refusals
from pipeline.config.defaults import choose_objective, id_dims, reads_history, with_defaults
from pipeline.config.inheritance import inherited_settings, inherited_shape, inherited_threshold
from pipeline.config.model_fit import check_fit
from pipeline.config.origins import LayeredSettings, Origin
from pipeline.config.pair_plan import degrees_would_leak, labelled_relation, training_pairs
from pipeline.config.registry import TASKS, label_kind_of_head
from pipeline.config.resources import useful_training_gpus
from pipeline.config.run_settings import RunSettings
from pipeline.config.settings import ThresholdSettings, TrainSettings
from pipeline.config.static import check_static
from pipeline.config.train_spec import TrainSpec
from pipeline.config.unused_flags import Job, unused_flags


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """A request, and what it names, opened.

    Attributes:
        graph: A partitioned graph, or the `GraphOutline` of one that is still to be made.
        init_from: The folder and the manifest of --init-from.
        inherited: The settings of that model which no flag names, and which still apply.
        target_types: The types that the ids of `targets` may be of. That is one, unless only partitioning can tell.
    """

    request: RunSettings
    graph: Graph
    init_from: tuple[Folder, ModelManifest] | None = None
    inherited: dict[str, Any] = field(default_factory=dict)
    targets: Targets | None = None
    target_types: tuple[NodeType, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunPlan(RunInputs):
    """All that is decided about a training run before it starts.

    Attributes:
        settings: Everything that decides the weights, with all defaults.
        origins: Where each of the request's settings came from, by name.
        threshold: What the flags ask of the threshold, or else what was asked of the model of --init-from.
        objective: A name in `TASKS`.
        head: A name in `HEADS`, if the objective learns from labels.
        id_dims: For each node type, the width of its learned id vectors, or 0.
    """

    settings: TrainSettings
    origins: dict[str, Origin]
    threshold: ThresholdSettings
    objective: str
    head: str | None
    id_dims: dict[NodeType, int]

    def with_overrides(self, values: dict[str, Any]) -> "RunPlan":
        """Returns the plan as if `values` had been given as flags too, with the defaults that follow for the rest."""
        return _resolve(self, values)

    @property
    def predicts(self) -> bool:
        """Whether the model will learn from labels."""
        return TASKS[self.objective].from_labels

    @property
    def made_from(self) -> dict[str, Any]:
        """All that decides the weights."""
        inputs: dict[str, Any] = {
            "graph": self.graph.manifest.fingerprint,
            "--init-from": self.init_from[1].fingerprint if self.init_from else None,
        }
        inputs |= self.settings.changed(TrainSettings)
        inputs.pop("--history", None)  # only its effect counts, so --no-history resumes a run that had no such flag
        if reads_history(self.settings, self.graph, self.targets):
            inputs["--history"] = True
        if self.targets:
            inputs["targets table"] = self.targets.version
        if self.targets and self.targets.horizon:
            inputs["--horizon"] = self.targets.horizon
        return inputs

    def all_settings(self) -> dict[str, tuple[Any, Origin]]:
        """Returns the value and the origin of each of the request's settings, by name."""
        values = vars(self.request) | vars(self.settings) | vars(self.threshold)
        origins = dict(self.origins)
        if self.request.horizon is None and self.targets and self.targets.horizon is not None:
            horizon = self.targets.horizon
            values["horizon"] = f"{horizon / DAY:g} days" if self.targets.timeline.unit else horizon
            origins["horizon"] = Origin.INIT_FROM if self.init_from and not self.targets.question else Origin.TARGETS
        return {name: (values[name], origin) for name, origin in origins.items()}

    def useful_gpus(self, memory: float) -> int | None:
        """Returns the most GPUs that make this run faster, on machines with `memory` bytes, or None for no limit."""
        return useful_training_gpus(self.graph, self.settings, self.request, self.id_dims, memory)

    def warnings(self, in_this_process: bool = False) -> list[str]:
        """Names the flags that have no effect."""
        job = Job(
            request=self.request,
            schema=self.graph.manifest,
            settings=self.settings,
            objective=self.objective,
            has_id_vectors=any(self.id_dims.values()),
            has_targets=self.targets is not None,
            in_this_process=in_this_process,
        )
        return unused_flags(job, self.request.given)

    def spec(self, out: Folder, checkpoints: Folder, minutes: float | None = None) -> TrainSpec:
        """Returns what the workers get, to write the weights to `out` within any `minutes`."""
        inherited = set(self.inherited)
        if not self.request.changed(ThresholdSettings):
            inherited.add("threshold")
        return TrainSpec(
            graph=self.graph,
            settings=self.settings,
            out=out,
            checkpoints=checkpoints,
            run=fingerprint(self.made_from),
            checkpoint_seconds=self.request.checkpoint_seconds,
            init_from=self.init_from,
            inherited=frozenset(inherited),
            report=self.request.report,
            minutes=minutes,
            threshold=self.threshold,
            cuda_graph=self.request.cuda_graph,
            targets=self.targets,
        )


def plan_run(request: RunSettings, graph: Graph) -> RunPlan:
    """Plans a training run, or refuses it.

    Args:
        request: The user's settings. Its `given` says which they named, and no default changes those.
        graph: Of which the manifest is read. With a `GraphOutline`, the defaults that go by counts are provisional,
            and whatever is refused would be refused after partitioning too.
    """
    refusals.check_flags(request)
    inputs = RunInputs(request=request, graph=graph)
    start = None
    if request.init_from is not None:
        folder = Folder(request.init_from)
        start = ModelManifest.read(folder)
        check_fit(graph, folder, start)
        inputs = replace(inputs, init_from=(folder, start))
    relation = labelled_relation(request, graph, start)
    has_targets = request.targets is not None or relation is not None
    if start:
        inputs = replace(inputs, inherited=inherited_settings(request, graph, has_targets, start))
    if relation and start and start.predicts and start.labelled_relation != relation:
        raise InputError(
            f"--init-from {request.init_from} learnt other labels than those of the pairs of {relation}, and has "
            "other inputs. Leave --init-from out."
        )
    if relation:
        pairs = training_pairs(request, graph, relation, request.task or inputs.inherited.get("task"))
        inputs = replace(inputs, targets=pairs, target_types=(pairs.node_type,))
    elif has_targets:
        inputs = _with_targets(inputs)
    else:
        refusals.check_without_targets(request)
    if inputs.targets and request.horizon is None and not inputs.targets.question and start and start.target_split:
        inputs = replace(inputs, targets=replace(inputs.targets, horizon=start.target_split.horizon))
    plan = _resolve(inputs, {})
    if plan.targets:
        refusals.check_horizon(plan.targets)
    return plan


def _with_targets(inputs: RunInputs) -> RunInputs:
    request = inputs.request
    graph = inputs.graph
    settings = replace(request.subset(TrainSettings), **inputs.inherited)
    node_type = settings.target_type or graph.manifest.target_type
    possible_types: tuple[NodeType, ...] = ()
    # An outline has no ids yet, to compare the targets' with.
    if node_type is None and isinstance(graph, GraphOutline) and not answers_a_question(str(request.targets)):
        possible_types = tuple(graph.node_sets)
        node_type = possible_types[0]
    targets = Targets.open(
        str(request.targets),
        graph,
        node_type,
        labelled=True,
        task=label_kind_of_head(settings.task),
        horizon=request.horizon,
    )
    return replace(inputs, targets=targets, target_types=possible_types or (targets.node_type,))


def _resolve(inputs: RunInputs, overrides: dict[str, Any]) -> RunPlan:
    """Lays the defaults beneath the flags and the `overrides`, and checks the result."""
    request = inputs.request
    graph = inputs.graph
    start = inputs.init_from[1] if inputs.init_from else None

    layered = LayeredSettings.from_request(request)
    layered = layered.with_fixed(inputs.inherited, Origin.INIT_FROM)
    layered = layered.with_fixed(overrides, Origin.TUNE)
    layered = with_defaults(layered, graph, inputs.targets)
    if inputs.init_from:
        shape = inherited_shape(layered.settings, layered.fixed, *inputs.init_from)
        layered = layered.with_fixed(shape, Origin.INIT_FROM)
    settings = layered.settings

    origins = dict(layered.origins)
    threshold = request.subset(ThresholdSettings)
    if start and not threshold.changed(ThresholdSettings):
        threshold = inherited_threshold(settings, start)
        origins |= {name: Origin.INIT_FROM for name, value in vars(threshold).items() if value is not None}

    objective = choose_objective(settings, graph)
    head = _check(inputs, settings, objective)
    return RunPlan(
        request=request,
        graph=graph,
        init_from=inputs.init_from,
        inherited=inputs.inherited,
        targets=inputs.targets,
        target_types=inputs.target_types,
        settings=settings,
        origins=origins,
        threshold=threshold,
        objective=objective,
        head=head,
        id_dims=id_dims(settings, graph, inputs.targets, start),
    )


def _check(inputs: RunInputs, settings: TrainSettings, objective: str) -> str | None:
    """Makes every refusal that the resolved `settings` call for. Returns the head that learns from the labels."""
    request = inputs.request
    graph = inputs.graph
    targets = inputs.targets
    refusals.check_objective(settings, objective, targets)
    if inputs.init_from:
        refusals.check_history(inputs.init_from[1], objective)
    if settings.degree_features and degrees_would_leak(graph, targets):
        raise InputError(
            "Without times, a node's degree counts the very edge that a row of --targets asks about, and so shows "
            "whether that exists. Leave out --degree-features, or partition with --time-column."
        )
    refusals.check_relation_fanouts(settings, graph)
    refusals.check_label_inputs(settings, objective, graph, targets)
    if targets and targets.timed:
        check_static(graph, inputs.target_types, len(settings.fanouts), request.static)
    if isinstance(targets, PairTargets) and targets.timed:
        check_static(graph, [targets.dst_type], len(settings.fanouts), request.static)
    labels = refusals.find_labels(settings, objective, graph, targets)
    head = refusals.choose_head(settings, labels) if labels else None
    refusals.check_class_weight(settings, head)
    refusals.check_two_class_flags(request, head, labels)
    refusals.check_edges(settings, objective, graph)
    metrics = refusals.possible_metrics(settings, objective, head, graph, labels)
    refusals.check_metric(settings, metrics, head or f"--objective {objective}")
    refusals.check_sampler(settings.sampler, refusals.dgl_ruled_out(graph, targets, request.store))
    return head
