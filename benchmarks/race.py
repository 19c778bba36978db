"""The sections `race` and `run` of `benchmarks.speed`: the main job's parts, and then all of it, against DGL."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, Row

STEP_TARGETS = {"stock": 7.0, "tuned": 1.6}
EMBED_TARGETS = {"stock": 7.0, "tuned": 2.0}
FLOOR_TARGET = 1 / 1.25
NIGHT_TARGET, RUN_TARGET = 1.6, 1.4
RUN_EPOCHS = 3


def race(bench: Bench, steps: int, peers: list[str]) -> list[Row]:
    """A step, `embed` and a night."""
    partition = bench.runs["partition"][0]

    def ours() -> dict[str, float]:
        trained = bench.train("model", "--epochs", 2, "--max-steps", steps, "--no-report").output
        step = trained["epoch_seconds"][-1] / trained["steps_per_epoch"]
        floor = bench.run("floor", "benchmarks.tuned", "benchmarks.floor", partition.output["features"]).output
        embed = bench.embed("model")
        with tempfile.TemporaryDirectory(dir=bench.work) as cold:
            paths = "--model", bench.work / "model", "--root", f"{cold}/root"
            night = bench.run("night", "sagepipe", "nightly", *paths, *_from_tables(bench, cold))
        return {"step": step, "floor": sum(floor.values()), "embed": embed.seconds, "night": night.seconds}

    def theirs() -> dict[str, float]:
        figures = {}
        for peer in peers:
            run = bench.peer(f"{peer} DGL", peer, "--steps", steps)
            figures[f"{peer} step"] = run.output["step_seconds"]
            figures[f"{peer} embed"] = run.output["inference_seconds"]
            figures[f"{peer} load"] = run.output["load_seconds"]
            figures[f"{peer} night"] = run.seconds - run.output["training_seconds"]
        return figures

    seconds, rows = bench.in_turns(ours, theirs), []
    step_ms = 1000 * seconds["step"]
    for peer in peers:
        rows.append(
            Row("a training step", "ms", step_ms, f"{peer} DGL", 1000 * seconds[f"{peer} step"], STEP_TARGETS[peer])
        )
    rows.append(Row("a training step", "ms", step_ms, "the floor", 1000 * seconds["floor"], FLOOR_TARGET))
    for peer in peers:
        what, against = "`embed`, the whole command", f"{peer} DGL's inference alone"
        rows.append(Row(what, "s", seconds["embed"], against, seconds[f"{peer} embed"], EMBED_TARGETS[peer]))
    what, against = "a night, from tables, with a cold cache", "tuned DGL, writing nothing"
    rows.append(Row(what, "s", seconds["night"], against, seconds["tuned night"], NIGHT_TARGET))
    rows.append(Row("`partition`", "s", partition.seconds, "loading into DGL", seconds["tuned load"], None))
    return rows


def whole_run(bench: Bench) -> list[Row]:
    """A default `run` with its report, and each side's time to a validation score that both reach.

    Both validate after each epoch, from sampled neighbours. The peer's validation counts only toward the score.
    """

    def both() -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=bench.work) as cold:
            flags = "--out", f"{cold}/out", "--epochs", RUN_EPOCHS
            ours = bench.run("run", "sagepipe", "run", *flags, *_from_tables(bench, cold))
            our_scores = _scores_over_time(ours.seconds, ours.output, Path(cold, "out/model/metrics.jsonl"))
        theirs = bench.peer("tuned DGL, whole run", "tuned", "--epochs", RUN_EPOCHS)
        startup = theirs.seconds - theirs.output["main_seconds"]
        their_scores = [(startup + seconds, score) for seconds, score in theirs.output["scores_over_time"]]
        goal = min(max(score for _, score in scores) for scores in (our_scores, their_scores))
        goal = int(100 * goal) / 100  # or a difference in the third digit would decide by a whole epoch
        return {
            "ours": ours.seconds,
            "theirs": theirs.seconds - theirs.output["validation_seconds"],
            "goal": goal,
            "ours to goal": next(seconds for seconds, score in our_scores if score >= goal),
            "theirs to goal": next(seconds for seconds, score in their_scores if score >= goal),
        }

    seconds = bench.in_turns(both)
    what = f"`run` with {RUN_EPOCHS} epochs and its report"
    against = f"tuned DGL's loading, {RUN_EPOCHS} epochs and inference"
    to_goal = f"from tables to a validation F1 of {seconds['goal']:.2f}"
    return [
        Row(what, "s", seconds["ours"], against, seconds["theirs"], RUN_TARGET),
        Row(to_goal, "s", seconds["ours to goal"], "tuned DGL", seconds["theirs to goal"], None),
    ]


def _from_tables(bench: Bench, cold: str) -> tuple[object, ...]:
    tables = "--nodes", bench.tables / "nodes", "--edges", bench.tables / "edges"
    return *tables, "--cache-dir", f"{cold}/cache", "--workers", 1, "--device", "cpu", "--json"


def _scores_over_time(seconds: float, result: dict[str, Any], metrics: Path) -> list[tuple[float, float]]:
    """Returns, for each epoch of a `run`, when its score was known and that score.

    Any time that no later stage accounts for is counted as coming before the first epoch.
    """
    stages = result["train"]["stage_seconds"]
    epochs = [line for line in map(json.loads, metrics.read_text().splitlines()) if "epoch" in line]
    validation = (stages["epochs and validation"] - sum(epoch["seconds"] for epoch in epochs)) / len(epochs)
    clock = seconds - result["embed"]["seconds"] - sum(stages.values()) + stages["loading"]
    scores = []
    for epoch in epochs:
        clock += epoch["seconds"] + validation
        scores.append((clock, epoch["val"]["micro_f1"]))
    return scores
