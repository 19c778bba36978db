"""A worker's whole part in training: set up, run the loop, save the best weights, and score them exactly."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from partitioning.formats.checkpoint import CheckpointFiles, LoopPosition
from partitioning.formats.graph import SPLITS, TEST, TRAIN, VAL
from partitioning.formats.inventory import WEIGHTS, edge_profile_tensor, input_tensor
from partitioning.formats.manifest import Curve, ModelManifest, Scores
from partitioning.io import Digest, InputError, Stopwatch, fingerprint, handover, listed, log
from partitioning.io.machine import return_freed_memory
from pipeline.config.clock import model_timeline
from pipeline.config.registry import TASKS
from pipeline.config.settings import TrainSettings, WorkerSettings
from pipeline.config.train_spec import TrainSpec
from pipeline.explanations.references import References, measure_references
from pipeline.inference.embed import Spread
from pipeline.inference.id_files import IdFiles, save_id_vectors
from pipeline.inference.known_labels import neighbour_labels
from pipeline.inference.saved_model import load_saved_model, save_model
from pipeline.nights.feature_shift import edge_profile, feature_profile
from pipeline.nights.training_profile import training_profile
from pipeline.nn.layer_edits import edited_modules, import_digests, layer_outputs, source_digest
from pipeline.nn.linear import fastest_route, taking_route
from pipeline.nn.model import Model, new_model
from pipeline.reports.budget import Budget
from pipeline.reports.importance import feature_importance
from pipeline.reports.link_baselines import link_baselines
from pipeline.reports.projection import PROJECTED_NODES, Projection, project
from pipeline.runtime.device import has_bfloat16
from pipeline.runtime.memory import reusing_memory
from pipeline.sampling.samplers import choose_sampler
from pipeline.stores import Seeds, Store, Worker, open_store
from pipeline.stores.out_of_memory import explaining_out_of_memory
from pipeline.stores.view import View
from pipeline.tasks.classification import LabelEvaluator
from pipeline.tasks.curves import score_curves
from pipeline.tasks.examples import target_examples
from pipeline.tasks.joint import JointTask
from pipeline.tasks.label_task import LabelTask, labelled_nodes
from pipeline.tasks.link import LinkPrediction
from pipeline.tasks.supervised import supervised_task
from pipeline.tasks.task import Evaluator, Task
from pipeline.tasks.timed_link import TimedLinkPrediction
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.evaluation import EmbeddingSample, Validation, evaluate_exactly
from pipeline.training.inputs import fit_encoders, fit_to_batches, new_id_tables
from pipeline.training.loop import TrainingLoop
from pipeline.training.optimizer import DataParallelOptimizer, plan_schedule
from pipeline.training.refusals import check_batches, check_memory, check_settings
from pipeline.training.runners import can_capture
from pipeline.training.score_meaning import check_classes
from pipeline.training.step import TrainStep
from pipeline.training.trained_on import TrainedOn

if TYPE_CHECKING:
    from pipeline.reports.baselines import BaselineRows


class Trained(NamedTuple):
    """What the first worker returns. The last two are for the report, and are None without one."""

    manifest: ModelManifest
    projection: Projection | None
    baseline_rows: "BaselineRows | None"


def train(spec: TrainSpec, machine: WorkerSettings) -> Trained | None:
    """Runs on every worker. The first writes the weights, and returns their manifest."""
    run = TrainingRun(spec, machine)
    worker, task = run.worker, run.task
    nodes, spread = spec.graph.node_sets[task.seeds.node_type], Spread(spec.settings.dim, worker.device)
    plotted = EmbeddingSample(nodes, PROJECTED_NODES, worker) if spec.report else None
    with (
        explaining_out_of_memory(worker, "lower --batch-size, --fanouts or --dim"),
        taking_route(fastest_route(worker, training=False)),
    ):
        model = run.new_model()
        history = run.fit(model)
        id_files, files = run.save(model)
        references = run.references(model)
        baseline_rows, findings = run.inspect(model, history, references) if spec.report else (None, {"baselines": {}})
        run.close_stores()
        evaluators: dict[str, Evaluator] = {**task.evaluators, **({"plot": plotted} if plotted else {})}
        scores = evaluate_exactly(
            evaluators, model, worker, task.evaluation_view, spec.settings.precision, {nodes.type: spread}
        )
        for view, more in task.more_evaluations:
            for name, found in evaluate_exactly(more, model, worker, view, spec.settings.precision, {}).items():
                scores[name] |= found
    results: dict[str, Any] = {
        "val": scores.get("val"),
        "test": scores.get("test"),
        "spread": spread.total(worker.group, task.min_spread, nodes.type),
        "id_files": id_files,
        "references": references,
        "curves": run.curves(),
    }
    run.clock.lap("exact scores")
    if worker.group.rank:
        return None
    projection = project(nodes, plotted.nodes, plotted.embeddings) if plotted else None
    return Trained(run.describe(model, files, history | findings | results), projection, baseline_rows)


def try_settings(spec: TrainSpec, machine: WorkerSettings) -> None:
    """Runs only the training loop, for a trial of `tune`. It logs each epoch, and never scores the test."""
    run = TrainingRun(spec, machine)
    if not run.task.epoch_evaluator:
        raise InputError(f"`tune` chooses by validation scores, and {spec.graph.folder} gives none. Check its split.")
    with explaining_out_of_memory(run.worker, "lower --batch-size, --fanouts or --dim"):
        run.fit(run.new_model(), logs_earlier_epochs=True)


class TrainingRun:
    """The stages of one worker's training. All but `describe` are collectives."""

    def __init__(self, spec: TrainSpec, machine: WorkerSettings) -> None:
        """Joins the other workers, checks the settings, reads the task's examples, and finds any checkpoint."""
        self.spec, self.settings, self.clock = spec, spec.settings, Stopwatch()
        self.worker = worker = Worker(spec.graph, machine, in_feats := spec.estimate_in_feats())
        check_settings(worker, spec)
        check_memory(worker, spec, in_feats)
        self.objective = spec.objective
        self.task, self._trained_on = _new_task(worker, spec)
        if spec.settings.metric not in (None, self.task.metric):
            raise InputError(f"--objective {self.objective} is scored by {self.task.metric}. Leave --metric out.")
        supervised = self.task.supervised if isinstance(self.task, JointTask) else self.task
        self.supervised = supervised if isinstance(supervised, LabelTask) else None
        check_classes(spec, self.task)
        if spec.settings.inductive and not self.task.training_view.inductive:
            self.task.training_view = replace(self.task.training_view, inductive=self.task.seeds.node_type)
        # The class that --layer names may have been edited since a checkpoint was written.
        self.layer_source = source = source_digest(spec.settings.layer)
        self.layer_imports = import_digests(spec.settings.layer)
        run = fingerprint([spec.run, source, *self.layer_imports.values()]) if source else spec.run
        if spec.settings.class_weight:  # the head of an older release's checkpoint has the weights in its bias
            run = fingerprint([run, "calibrated"])
        files = CheckpointFiles(spec.checkpoints, run)
        self.checkpoints = Checkpoints(files, worker)
        self.checkpoint = self.checkpoints.latest()
        if spec.minutes == 0 and not self.checkpoint:
            raise InputError(
                f"--minutes 0 finishes a run that was cut off, and {spec.checkpoints} has no checkpoint of this graph "
                "and these settings. Give the flags of that run, or more minutes."
            )
        self._stores: dict[View, Store] = {}  # from `fit` until `close_stores`
        self._neighbour_labels: dict[View, Tensor] = {}

    @property
    def has_own_times(self) -> bool:
        """Whether each training example is asked about at a time of its own."""
        return self.task.seeds.times is not None

    def new_model(self) -> Model:
        """Builds the model from the seed, so that all workers have the same, or from the model of --init-from."""
        init_from, settings = self.spec.init_from, self.settings
        start = init_from and (load_saved_model(*init_from, allow_edits=True), init_from[1])
        edited = edited_modules(init_from[1]) if init_from else []
        if edited:
            log.warning(
                "The code of %s has changed since --init-from was trained. The new code trains.", listed(edited)
            )
        spec, worker, view = self.spec, self.worker, self.task.training_view
        encoders = (self.checkpoint and self.checkpoint.encoders) or fit_encoders(spec, worker, self.task)
        with torch.random.fork_rng([]):
            torch.manual_seed(settings.seed)
            learnt = self.task.manifest_fields() | {"future_dates": not self.has_own_times}
            target = self.task.seeds.node_type
            model = new_model(encoders, settings, spec.graph.manifest, self.task.new_head, target, learnt)
        self.task.init_layers(model)
        self.task.init_head(model.head, start)
        if start:
            try:
                model.layers.load_state_dict(start[0].layers.state_dict())
            except RuntimeError as error:
                raise InputError(f"The tensors of --init-from do not fit --layer. {error}") from None
            model.ages.load_state_dict(start[0].ages.state_dict())
            model.blocks.load_state_dict(start[0].blocks.state_dict())
            if (
                (ours := model.labels)
                and (old := start[0].labels)
                and (old.classes, old.paths) == (ours.classes, ours.paths)
            ):
                ours.load_state_dict(old.state_dict())
            if model.edges and start[0].edges:
                model.edges.load_state_dict(start[0].edges.state_dict())
        model.to(worker.device)
        model.id_tables, model.id_dropout = new_id_tables(spec, worker, view), settings.id_dropout
        return model

    def fit(self, model: Model, logs_earlier_epochs: bool = False) -> dict[str, Any]:
        """Runs the training loop, leaves the best weights in `model`, and returns the manifest's fields about that."""
        settings, worker, task, group = self.settings, self.worker, self.task, self.worker.group
        most_edges = max(edge_set.num_edges for edge_set in worker.graph.edge_sets.values())
        self._sampler = sampler = choose_sampler(
            settings.sampler,
            worker.device,
            most_edges,
            worker.partitioned,
            self.has_own_times or worker.graph.manifest.timed,
        )
        log.info("Sampler: %s, because %s.", *sampler)
        store, task.seeds = self._in_view(model, task.training_view, task.seeds)
        # A resumed run keeps the batch and the products that it began with, whatever its workers are now.
        position = self.checkpoint.position if self.checkpoint else self._starting_position()
        schedule = plan_schedule(settings, task.learning_rate, position.workers, group.total(len(task.seeds)))
        check_batches(worker, model, store, task.seeds, schedule.batch_size, task)
        if not self.checkpoint and not self.spec.init_from:
            fit_to_batches(model, task, store, schedule.batch_size, group)
        validate: Callable[[], Scores] | None = None
        capture = self.spec.cuda_graph and can_capture(model, task, store, -(-schedule.batch_size // group.size))
        if task.epoch_evaluator and task.validates_exactly:
            validate = functools.partial(self._score_exactly, task.epoch_evaluator, task.validates_exactly, model)
        elif task.epoch_evaluator:
            lists = [self._in_view(model, task.evaluation_view, seeds) for seeds in task.epoch_evaluator.seeds]
            evaluated, seeds = lists[0][0], [seeds for _, seeds in lists]
            for of_list in seeds:
                check_batches(worker, model, evaluated, of_list, schedule.batch_size)
            validate = Validation(task.epoch_evaluator, seeds, model, evaluated, group, schedule.batch_size, capture)
        # Not every layer that DGL can call works in bfloat16.
        bfloat16 = settings.precision == "auto" and has_bfloat16(worker.device) and not settings.layer
        optimizer = DataParallelOptimizer(model, schedule, settings.weight_decay, group, bfloat16)
        loop = TrainingLoop(TrainStep(optimizer, task, store, capture), self.spec, validate, self.checkpoints, position)
        handover.clear()  # the tables have been read
        return_freed_memory()
        self.clock.lap("loading")
        for number in range(len(position.epochs) * logs_earlier_epochs):
            loop.log_epoch(number + 1)
        gpus = [worker.device] if worker.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), taking_route(position.products), reusing_memory():  # a step may seed torch
            loop.run(self.checkpoint)
        self.clock.lap("epochs and validation")
        if (steps := loop.steps_per_epoch * len(loop.position.epochs)) < (warmup := schedule.warmup_steps):
            log.warning(
                f"Training ended after {steps} steps, within its warm-up of {warmup}. See --epochs and --warmup-steps."
            )
        how = {"products": None if gpus else position.products} | {
            "sampler": sampler.name,
            "cuda_graph": capture,
            "stopped_at_minutes": self.spec.minutes if loop.out_of_time else None,
            "steps_per_epoch": loop.steps_per_epoch,
        }
        return vars(schedule) | how | {"best_epoch": loop.position.best_epoch, "epochs": loop.position.epochs}

    def _in_view(self, model: Model, view: View, seeds: Seeds) -> tuple[Store, Seeds]:
        """Returns a view's store, and the seeds with any labels that they see there. Each is loaded once."""
        worker, dtype = self.worker, torch.float32 if self.settings.precision == "float32" else torch.float16
        if view not in self._stores:
            first = next(iter(self._stores.values()), None)
            self._stores[view] = open_store(worker, view, model.encoders, self._sampler.new_sampler, dtype, first)
            if model.labels:
                # More folds show more labels, but fewer nodes then miss the same, and id vectors learn those by heart.
                folds = 2 if model.id_tables else 3
                self._neighbour_labels[view] = neighbour_labels(model.labels, worker, view, folds)
        if model.labels:
            rows = seeds.nodes - worker.books[seeds.node_type].own_span.start
            seeds = replace(seeds, neighbour_labels=self._neighbour_labels[view][rows])
        return self._stores[view], seeds

    def references(self, model: Model) -> dict[str, list[float]]:
        """Measures the typical inputs of a model that learnt from labels, for its explanations."""
        if not self.supervised:
            return {}
        labels = self.supervised.labels
        store, seeds = self._in_view(model, self.task.training_view, labels.seeds(labels.of_split(TRAIN)))
        return measure_references(self.worker, model, store, seeds)

    @torch.no_grad()
    def inspect(
        self, model: Model, history: dict[str, Any], references: References
    ) -> tuple["BaselineRows | None", dict[str, Any]]:
        """Does the report's work that needs the graph. Returns any rows for baselines, and manifest fields."""
        worker, task = self.worker, self.task
        steps = history["steps_per_epoch"] * len(history["epochs"])
        loader = model.layers.loader(self._stores[task.training_view])
        budget = Budget.after(model, loader, steps, history["batch_size"] // worker.group.size)
        if isinstance(task, LinkPrediction):
            self.close_stores()
            baselines, sources = link_baselines(worker, task, budget)
            self.clock.lap("baselines")
            return None, {"baselines": baselines, "report_rows": {name: {"test": sources} for name in baselines}}
        if not self.supervised:
            return None, {"baselines": {}}
        from pipeline.reports.baselines import BaselineRows  # it imports scikit-learn, which takes a second

        supervised, labels = self.supervised, self.supervised.labels
        views = {TRAIN: supervised.training_view, VAL: supervised.evaluation_view, TEST: supervised.evaluation_view}
        splits = {
            split: self._in_view(model, view, labels.seeds(labels.of_split(split))) for split, view in views.items()
        }
        rows = BaselineRows.gather(worker, model, labels, splits, budget)
        self.clock.lap("rows for baselines")
        explained = supervised.manifest_fields().get("label_scale", labels.classes)
        split = "val" if "val" in supervised.evaluators else "train"
        importance, count = feature_importance(worker, model, *splits[SPLITS[split]], explained, references, budget)
        self.clock.lap("feature importance")
        return rows, {"baselines": {}, "importance": importance, "report_rows": {"importance": {split: count}}}

    def close_stores(self) -> None:
        """Frees their memory, for exact inference."""
        self._stores, self._neighbour_labels = {}, {}

    def curves(self) -> dict[str, Curve]:
        """For two classes, returns what each threshold would flag, once the task's evaluators have scored."""
        evaluators, fixed = self.task.evaluators.items(), self.spec.threshold.fixed_threshold
        scored = {name: each.scored for name, each in evaluators if isinstance(each, LabelEvaluator) and each.scored}
        by_weights = self.task.manifest_fields().get("threshold")
        return score_curves(scored, [fixed or 0.0, by_weights or 0.0], self.worker.group)

    def _score_exactly(self, evaluator: Evaluator, view: View, model: Model) -> Scores:
        return evaluate_exactly({"val": evaluator}, model, self.worker, view, self.settings.precision, {})["val"]

    def _starting_position(self) -> LoopPosition:
        route = fastest_route(self.worker, training=True, bfloat16=self.settings.precision == "auto")
        return LoopPosition(workers=self.worker.group.size, products=self.worker.group.all_gather_object(route)[0])

    def save(self, model: Model) -> tuple[IdFiles, dict[str, Digest]]:
        """Writes the weights. Returns the files of the id vectors, and on the first worker the digests of all."""
        out, hidden = self.spec.out, self.task.training_view.inductive
        id_files, files = save_id_vectors(out, model, self.worker)
        if not self.worker.group.rank:
            profiles = {
                input_tensor(name, "profile"): feature_profile(
                    nodes, model.encoders[name].encoding.vocabularies, name == hidden
                )
                for name, nodes in self.spec.graph.node_sets.items()
            }
            for name, relation in self.spec.graph.manifest.relations.items():
                if relation.has_features:
                    buffers = {key: each.cpu().numpy() for key, each in model.named_buffers()}
                    profiles[edge_profile_tensor(name)] = edge_profile(
                        self.spec.graph.predicted(name), relation, buffers
                    )
            profiles |= training_profile(self.spec.graph, hidden)
            with out.recording() as weights:
                save_model(out, model, profiles)
            files = weights | files
            model.fingerprint = fingerprint(sorted(files.items())) if model.id_tables else files[WEIGHTS]["sha256"][:32]
            if self.settings.positive_class is not None:  # the same weights give other scores for the other class
                model.fingerprint = fingerprint([model.fingerprint, self.task.manifest_fields().get("positive_class")])
            with out.recording() as record:  # no part of the fingerprint, since it changes no embedding
                self._trained_on.write(out)
            files |= record
        log.info("The weights are saved, and are now scored as `embed` would use them.")
        return id_files, files

    def describe(self, model: Model, files: dict[str, Digest], fields: dict[str, Any]) -> ModelManifest:
        """Returns the manifest of the saved model, which has `fields` too."""
        spec, worker, graph, target = self.spec, self.worker, self.spec.graph, self.task.seeds.node_type
        schema = graph.manifest.schema_fields()
        schema["timeline"] = model_timeline(graph.manifest, self.task.target_split)
        manifest = ModelManifest(
            fingerprint=str(model.fingerprint),
            contents=files,
            graph=graph.manifest.fingerprint,
            init_from=spec.init_from[1].fingerprint if spec.init_from else None,
            settings=self.settings.values(TrainSettings),
            layer_source=self.layer_source,
            layer_imports=self.layer_imports,
            encodings={name: encoder.encoding for name, encoder in model.encoders.items()},
            encoding=model.encoders[target].encoding,
            target_type=target,
            relation=self.task.relation,
            trained_until=self.task.training_view.before,
            target_split=self.task.target_split,
            future_dates=not self.has_own_times,
            objective=self.objective,
            metric=self.task.metric,
            device=worker.device.type,
            workers=worker.group.size,
            store=worker.store_name,
            stage_seconds=self.clock.laps,
            **schema | self.task.manifest_fields() | fields,
        )
        if not manifest.layer:
            return manifest
        saved = load_saved_model(spec.out, manifest, allow_edits=True)  # on the CPU, as it will be checked
        return replace(manifest, layer_outputs=layer_outputs(manifest, saved))


def _new_task(worker: Worker, spec: TrainSpec) -> tuple[Task, TrainedOn]:
    """Builds the task of --objective, which scores nothing that --init-from was trained on. Adds its examples to those.

    Two objectives have variants, which the labels or the edges decide between.
    """
    settings = spec.settings
    trained_on = TrainedOn.read(*spec.init_from, spec.graph.manifest.fingerprint) if spec.init_from else TrainedOn()
    from_labels = spec.objective in ("supervised", "both")
    task: Task
    if from_labels:
        examples = target_examples(worker, spec.targets) if spec.targets else labelled_nodes(worker, settings)
        examples = trained_on.without_seen(worker, examples)
        new_task = JointTask.from_examples if spec.objective == "both" else supervised_task
        task = new_task(worker, settings, examples)
        if spec.init_from and task.target_split:
            task.target_split = trained_on.extended(task.target_split, spec.init_from[1].target_split)
        trained_on = trained_on.with_labels(worker, examples, spec.targets)
    elif spec.objective == "link" and spec.graph.predicted(settings.relation).timed:
        task = TimedLinkPrediction.from_graph(worker, settings)
    else:
        task = TASKS[spec.objective].load().from_graph(worker, settings)
    if task.relation:
        edge_set = spec.graph.predicted(task.relation)
        trained_on = trained_on.with_edges(worker, edge_set, task.training_view, scores_edges=not from_labels)
    return task, trained_on
