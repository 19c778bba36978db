"""`nightly --dry-run`: plans a night from the tables' columns and row counts, and writes nothing."""

from jobs.cluster.launcher import Launcher
from jobs.commands.dry_run import plan_result
from jobs.common import Result
from jobs.nightly.plan import NightPlan, after_earlier_nights, is_published, refuse_future_nights
from jobs.nightly.tables import open_tables
from partitioning.construct.outline import GraphOutline
from partitioning.formats.nights import Root
from partitioning.io import Folder
from pipeline.config.decisions import embedding_decisions, known_after_partition, model_decision
from pipeline.config.embed_plan import embedding_settings, embedding_warnings
from pipeline.config.resources import Decision
from pipeline.config.settings import TrainSettings


def describe_night(plan: NightPlan, launcher: Launcher) -> Result:
    """Returns the plan as the command's result. It takes no lease, so it shows the root as it is at this moment."""
    request = plan.request
    model = plan.model
    root = Root(Folder(request.root))
    folder = root.folder_of(plan.date)
    refuse_future_nights(root)
    published = is_published(plan, root)
    graph = GraphOutline(folder, open_tables(plan.inputs, Folder(request.model), model))
    decisions = {
        "model": model_decision(model),
        "date": Decision(plan.date, "--date asks for it" if request.date else "today, in UTC"),
        "embed_as_of": _time(plan),
    }
    if request.overwrite or not published:
        plan = after_earlier_nights(plan, root, replacing=published)
        decisions["checked_against"] = _checked_against(plan)
        decisions["space"] = _space(plan)
    settings = TrainSettings(**model.settings)
    decisions |= embedding_decisions(request, graph, settings, launcher.hardware(request), graph.manifest.nodes)
    outputs = {folder.url: _state(plan, published)}
    if request.keep:
        outputs |= {root.folder_of(date).url: "removed" for date in root.expired(request.keep, plan.date)}
    return plan_result(
        out=folder,
        outputs=outputs,
        graph=graph,
        settings=embedding_settings(request, model),
        decisions=decisions,
        warnings=embedding_warnings(request, model, launcher.runs_here(request.device)),
        after_partition=[*known_after_partition(graph), "whether the night passes its checks"],
    )


def _state(plan: NightPlan, published: bool) -> str:
    if published:
        return "replaced" if plan.request.overwrite else "finished"
    if plan.repeats:
        return "copied"
    return "backfill" if plan.past.backfill else "new"


def _time(plan: NightPlan) -> Decision:
    if not plan.model.timeline:
        return Decision("any time", "the graph has no times")
    if "--at" not in plan.made_from:
        return Decision(None, "the graph's end, since its times are plain numbers")
    return Decision(plan.made_from["--at"], "the start of the date" if plan.request.at is None else "--at asks for it")


def _checked_against(plan: NightPlan) -> Decision:
    if plan.past.previous:
        return Decision(plan.past.previous.manifest.date, "the last night before it")
    return Decision("training", "the root has no earlier night")


def _space(plan: NightPlan) -> Decision:
    latest = plan.past.latest
    if plan.past.same_model:
        return Decision("the root's", "the model has made a night there")
    if not latest:
        return Decision("the model's own", "the root has no night")
    if latest.manifest.dim != plan.model.settings["dim"]:
        return Decision("the model's own", "the root's vectors have another width, so the checks will hold it back")
    return Decision("the root's", f"the model is new, and is rotated to match {latest.manifest.date}")
