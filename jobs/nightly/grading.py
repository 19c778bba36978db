"""Grades the earlier nights whose outcome is in tonight's tables, and hands the others on to the next night.

A night holds a sample of all that is still waiting. So grading needs no older night, whatever --keep has removed.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.nightly.plan import NightPlan
from partitioning.formats.embeddings import Embeddings, write_part
from partitioning.formats.graph import Graph
from partitioning.formats.id_hashes import hash_ids, mix
from partitioning.formats.layout import RECOMMENDATIONS, SCORES
from partitioning.formats.manifest import NightManifest
from partitioning.formats.manifest.grades import Awaiting, Grade, Published
from partitioning.formats.nights import Night
from partitioning.formats.time_units import DAY
from partitioning.formats.times import Timeline
from partitioning.io import Folder, InputError, log
from partitioning.schema.questions import outcomes
from pipeline.config.clock import in_models_zone
from pipeline.nights.grades import grade_predictions, grade_recommendations, why_retrain

_MOST_ENTITIES = 100_000  # this and the next are about as many as a sample has
_MOST_SOURCES = 10_000
_KEPT_GRADES = 400
_PROMISED_LENGTHS = (20, 10)  # of a list, for which training has a recall


@dataclass(frozen=True)
class Grader:
    """`staged` has tonight's files so far, and `graph` is that of tonight's tables."""

    plan: NightPlan
    graph: Graph
    staged: Folder

    def graded(self, night: NightManifest) -> NightManifest:
        """Returns the manifest with the grades, and with the samples that wait for theirs."""
        if night.at is None or not self.graph.manifest.timeline:
            return night
        last = self.plan.past.previous
        waiting = last.manifest.awaiting if last else []
        due = [awaiting for awaiting in waiting if awaiting.due <= night.at]
        found = self._grade_predictions(last, due) | self._grade_recommendations(last, due) if last else {}

        still_waiting = [awaiting for awaiting in waiting if awaiting.file not in found]
        with self.staged.recording() as files:
            for awaiting in still_waiting:
                assert last
                self.staged.write(awaiting.file, last.inventory.read(awaiting.file))
            tonight = Embeddings(self.staged, night)
            own = [*self._keep_predictions(tonight, night.at), *self._keep_recommendations(tonight, night, night.at)]

        new_grades = sorted(filter(None, found.values()), key=lambda grade: grade.published.date)
        for grade in new_grades:
            _log_grade(grade)
        grades = [*(last.manifest.grades if last else []), *new_grades][-_KEPT_GRADES:]
        retrain = why_retrain(grades, night.model)
        if retrain:
            log.warning("%s", retrain)
        contents = night.contents | files
        return replace(night, contents=contents, awaiting=still_waiting + own, grades=grades, retrain=retrain)

    @property
    def _timeline(self) -> Timeline:
        assert self.graph.manifest.timeline
        return in_models_zone(self.graph.manifest.timeline, self.plan.model)

    def _after(self, time: float, length: float) -> float:
        timeline = self._timeline
        return timeline.shifted(time, length) if timeline.unit else time + length

    def _grade_predictions(self, last: Night, due: list[Awaiting]) -> dict[str, Grade | None]:
        """Returns, by file, those that need not wait any more. One that can never be graded has None."""
        plan = self.plan
        found: dict[str, Grade | None] = {}
        for question, of_question in itertools.groupby(due, lambda awaiting: awaiting.question):
            if question is None:
                continue
            asked = list(of_question)
            try:
                tables = plan.inputs.with_database(plan.model).extended
                if question.events not in tables:
                    raise InputError(f"Tonight's tables have no '{question.events}' under the `tables` of a --schema.")
                times = sorted({awaiting.at for awaiting in asked})
                labels = outcomes(tables[question.events].opened, question, times, self._timeline)
            except InputError as error:  # it must not cost tonight's scores
                log.warning(
                    "The predictions for '%s' of %s cannot be graded. %s", question.name, asked[0].published.date, error
                )
                found |= dict.fromkeys(awaiting.file for awaiting in asked)
                continue
            for awaiting in asked:
                if awaiting.at in labels:
                    published = last.read(awaiting.file)
                    found[awaiting.file] = grade_predictions(awaiting, published, labels[awaiting.at], plan.date)
        return found

    def _grade_recommendations(self, last: Night, due: list[Awaiting]) -> dict[str, Grade | None]:
        timeline = self._timeline
        complete_until = timeline.shifted(timeline.latest, DAY) if timeline.unit else timeline.end
        found: dict[str, Grade | None] = {}
        for awaiting in due:
            if awaiting.relation is None or awaiting.due > complete_until:
                continue
            found[awaiting.file] = None
            if awaiting.relation in self.graph.manifest.relations and self.graph.predicted(awaiting.relation).timed:
                published = last.read(awaiting.file)
                found[awaiting.file] = grade_recommendations(awaiting, published, self.graph, self.plan.date)
        return found

    def _keep_predictions(self, tonight: Embeddings, at: float) -> list[Awaiting]:
        model = self.plan.model
        horizon = model.target_split.horizon if model.target_split else None
        if not self.plan.request.predictions or not model.question or not horizon:
            return []
        published = Published(
            date=self.plan.date, model=model.fingerprint, kind="classes", metric="micro_f1", promised=None
        )
        if model.label_scale:
            published = replace(published, kind="numbers", metric="r2", adds_up=model.settings["metric"] != "mae")
        elif model.positive_class is not None:
            published = replace(published, kind="two classes", metric="roc_auc", adds_up=True)
        published = replace(published, promised=(model.test or model.val or {}).get(published.metric))
        awaiting = Awaiting(
            published=published,
            at=at,
            due=self._after(at, horizon),
            question=model.question,
            positive_class=model.positive_class,
        )
        share = _MOST_ENTITIES / tonight.of_type(model.target_type).num_nodes
        tables = [_sampled(table, "id", share) for table in _tables(tonight, SCORES, ["id", "prediction", "score"])]
        write_part(self.staged, awaiting.file, pa.concat_tables(tables))
        return [awaiting]

    def _keep_recommendations(self, tonight: Embeddings, night: NightManifest, at: float) -> list[Awaiting]:
        model = self.plan.model
        made = night.recommendations
        if not made or not model.ranking or not model.ranking.period or made["relation"] != model.relation:
            return []
        k = next((length for length in _PROMISED_LENGTHS if length <= made["k"]), made["k"])
        metric = f"recall_at_{k}"
        scores = model.test or model.val or {}
        promised = scores.get(metric)
        if made["include_linked"] != ("new_recall_at_20" in scores):  # these are not the lists that were scored
            promised = None if made["include_linked"] else scores.get(f"new_{metric}")
        published = Published(
            date=self.plan.date,
            model=model.fingerprint,
            kind="recommendations",
            metric=metric,
            promised=promised if self.plan.stock is None else None,
        )
        period = model.ranking.period
        if self._timeline.unit:
            period = math.ceil(period / DAY) * DAY
        awaiting = Awaiting(
            published=published,
            at=at,
            due=self._after(at, period),
            relation=model.relation,
            include_linked=made["include_linked"],
            k=k,
        )
        tables = []
        for table in _tables(tonight, RECOMMENDATIONS, ["src", "dst", "rank", "cold_start"]):
            table = table.filter((pc.field("rank") <= k) & ~pc.field("cold_start"))
            tables.append(_sampled(table.select(["src", "dst"]), "src", _MOST_SOURCES / made["sources"]))
        write_part(self.staged, awaiting.file, pa.concat_tables(tables))
        return [awaiting]


def _tables(tonight: Embeddings, folder: str, columns: list[str]) -> Iterator[pa.Table]:
    for name in tonight.manifest.contents:
        if name.startswith(f"{folder}/part-"):
            yield tonight.read(name, columns)


def _sampled(table: pa.Table, column: str, share: float) -> pa.Table:
    """Keeps the rows of a share of the ids, which are the same every night."""
    hashes = mix(hash_ids(table[column].combine_chunks()))
    return table.filter((hashes >> np.uint64(32)) < min(share, 1) * 2**32)


def _log_grade(grade: Grade) -> None:
    published = grade.published
    if grade.score is None:
        log.info(f"The night of {published.date} has no {published.metric}: all {grade.rows:,} outcomes are the same.")
        return
    promised = "" if published.promised is None else f" The score expected from training was {published.promised:.3f}."
    log.info(
        f"The night of {published.date} had a {published.metric} of {grade.score:.3f}, measured against what happened "
        f"since.{promised}"
    )
