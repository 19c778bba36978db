"""The first stage of partitioning with a --text-model, which `partition`, `run` and `nightly` share."""

import functools
from typing import TYPE_CHECKING

from jobs.cluster.launcher import Launcher
from partitioning.io import Digest, Folder, log

if TYPE_CHECKING:
    from partitioning.construct.plan import BuildPlan
    from partitioning.formats.inventory import Inventory


def with_encoded_texts(
    plan: "BuildPlan", out: Folder, earlier: "Inventory | None", launcher: Launcher, urls: list[str]
) -> tuple["BuildPlan", dict[str, Digest]]:
    """Returns a plan that reads text as the vectors of its text model, if it has one, and the files of those.

    Args:
        plan: The opened tables.
        out: Gets the files. A run that was cut off goes on from those that are there.
        earlier: The files of the last night, whose texts are not encoded again.
        launcher: Starts the workers, which encode on their GPUs if they have any.
        urls: Files that every machine must see.
    """
    from partitioning.construct.texts import find_texts
    from partitioning.formats.inventory import Inventory
    from partitioning.formats.text_vectors import TextVectors
    from partitioning.io.tasks import StageRunner

    model = plan.text_model
    if not model:
        return plan, {}
    text_files = find_texts(plan, StageRunner(out, launcher.task_runner(urls)))
    launcher.wait_for_imports()
    from pipeline.inference.texts import TextSpec, encode_on_worker

    spec = TextSpec(model, out, text_files, TextVectors(earlier, model) if earlier else None, launcher.device)
    function = functools.partial(encode_on_worker, spec)
    files, counts = launcher.run_on_workers(function, launcher.device, urls, "encode texts")
    log.info(f"Texts: {counts['encoded']:,} encoded with {model.name}, and {counts['reused']:,} reused.")
    vectors = TextVectors(Inventory(out, files, "Run the same command again."), model)
    return plan.with_text_vectors(vectors), files
