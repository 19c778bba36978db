"""The sections of a night's report on its scores: how they are spread, and whose changed most."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.report import figures
from jobs.report.page import Number, number, section, table
from jobs.report.results import reason_lines
from partitioning.formats.layout import PREDICTIONS, SCORES
from partitioning.formats.manifest import ModelManifest, NightManifest
from partitioning.formats.nights import Night
from partitioning.io import Folder
from pipeline.nights.score_table import NUM_REASONS

_SAMPLED_ROWS = 200_000
_MOVERS = 8


def score_sections(out: Folder, night: NightManifest, model: ModelManifest) -> list[str]:
    """Reads the night's staged files, one at a time."""
    name = "prediction" if model.label_scale else "score"
    files = [file for file in night.contents if file.startswith(f"{SCORES}/")]
    column = "score"
    if not files and (model.label_scale or model.positive_class is not None):
        files = [file for file in night.contents if file.startswith(f"{PREDICTIONS}/")]
        column = name
    step = math.ceil(max(night.measured.predicted_pairs or night.nodes, 1) / _SAMPLED_ROWS)
    scores = [np.empty(0)]
    last_scores = [np.empty(0)]
    movers = []
    for file in files:
        rows = Night(out, night).read(file, [column] if file.startswith(PREDICTIONS) else None)
        scores.append(rows[column].to_numpy()[::step])
        if "change" in rows.column_names:
            last_scores.append(rows["last_score"].drop_null().to_numpy()[::step])
            movers.append(_largest_changes(rows))
    tonight = _finite(scores)
    if not len(tonight):
        return []
    sections = [figures.score_spread(tonight, _finite(last_scores), name)]
    moved = _largest_changes(pa.concat_tables(movers)).to_pylist() if movers else []
    if moved:
        sections.append(_movers(moved, name, bool(model.classes) and model.positive_class is None))
    return sections


def _finite(pieces: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(pieces)
    finite: np.ndarray = values[np.isfinite(values)]
    return finite


def _largest_changes(rows: pa.Table) -> pa.Table:
    sizes = np.nan_to_num(pc.abs(rows["change"]).fill_null(0).to_numpy(), posinf=0)
    order = np.argsort(-sizes, kind="stable")[:_MOVERS]
    return rows.take(order[sizes[order] > 0])


def _movers(moved: list[dict], name: str, of_any_class: bool) -> str:
    rows = []
    for row in moved:
        reasons = [(row[f"reason_{place}"], row[f"value_{place}"]) for place in range(1, NUM_REASONS + 1)]
        change = Number(f"{'+' if row['change'] > 0 else ''}{number(row['change'])}")
        lines = reason_lines([reason for reason in reasons if reason[0]])
        rows.append([str(row["id"]), row["last_score"], row["score"], change, lines[:1]])
    note = f"The largest changes of the {name} since the night before. Only high scores have a reason."
    if of_any_class:
        note = "The largest changes since the night before. A score is the probability of the likeliest class."
    return section("Who moved most", table(["id", "before", "now", "change", "main reason"], rows), note)
