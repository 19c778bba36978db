"""Finds the reasons for a night's highest scores, in the driver's own process."""

import functools

import numpy as np

from jobs.cluster.launcher import run_here
from jobs.nightly.plan import NightPlan
from jobs.report.words import input_name
from partitioning.formats.embeddings import Embeddings
from partitioning.formats.graph import Graph
from partitioning.io import Folder, log
from pipeline.config.sizing import allowed_memory
from pipeline.nights.score_table import NUM_REASONS, REASON_COLUMNS, ReasonsById, worth_explaining


def find_reasons(plan: NightPlan, graph: Graph, tonight: Embeddings) -> ReasonsById:
    """`tonight` has the type that the model predicts for."""
    id_hashes = worth_explaining(tonight)
    if not len(id_hashes):
        return {}
    reasons: ReasonsById = run_here(
        functools.partial(_explain, plan, graph, id_hashes, tonight.manifest.at), plan.request.threads
    )
    return reasons


def _explain(plan: NightPlan, graph: Graph, id_hashes: np.ndarray, at: float | None) -> ReasonsById:
    """Imports torch, which a night without reasons may not need here."""
    from pipeline.explanations.reasons import top_reasons
    from pipeline.inference.id_files import SavedIdVectors
    from pipeline.inference.local import LocalSource
    from pipeline.inference.saved_model import load_saved_model
    from pipeline.inference.scratch import Scratch
    from pipeline.nn.footprint import SeedTooLargeError
    from pipeline.stores import HOST

    folder = Folder(plan.request.model)
    model = load_saved_model(folder, plan.model)
    scratch = Scratch(plan.request.cache_folder, int(allowed_memory(plan.request.memory_gb) / 2), HOST)
    source = LocalSource.of_stored(graph, SavedIdVectors(folder, plan.model), scratch)
    nodes = graph.node_sets[plan.model.target_type].find(id_hashes)
    order = nodes.argsort()
    found = top_reasons(model, plan.model, source, graph, nodes[order], at, NUM_REASONS)
    reasons: ReasonsById = {}
    try:
        for id_hash, of_node in zip(id_hashes[order].tolist(), found, strict=True):
            cells = [cell for name, value in of_node for cell in (input_name(plan.model, name), value)]
            reasons[id_hash] = cells + [None] * (len(REASON_COLUMNS) - len(cells))
    except SeedTooLargeError:
        log.warning("Some scores have no reasons, because one node's sampled neighbourhood does not fit in memory.")
    return reasons
