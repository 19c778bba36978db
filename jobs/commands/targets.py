"""`sagepipe targets`: from a schema and one of its questions to a table of labels."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jobs.common import JobSettings, OutputSettings, Result, job
from jobs.output.produce import output_state, produce
from jobs.output.staging import StagingArea
from partitioning.formats.layout import CLAIM
from partitioning.formats.manifest import Claim, TargetsManifest
from partitioning.io import Folder, Location, TableSettings, fingerprint, setting

if TYPE_CHECKING:
    from partitioning.construct.plan import InputTables


class TargetsRequest(JobSettings, OutputSettings):
    schema: Location = setting("A YAML file of `tables` and `questions`.", metavar="FILE")
    question: str = setting("The name of one of the `questions` in --schema.", metavar="NAME")
    out: Location = setting("The output folder, for a table with the columns id, time, label and split.", metavar="DIR")


@job(TargetsRequest)
def targets(request: TargetsRequest) -> Result:
    """Compute the labels of a schema's question at past times, as a targets table for `train`.

    Examples:
      sagepipe targets --schema schema.yaml --question churn --out churn
    """
    from partitioning.construct.plan import InputTables
    from partitioning.schema.files import read_schema

    inputs = InputTables.find(read_schema(str(request.schema), TableSettings()))
    return Labelling(inputs, request.schema, request.question, Folder(request.out), request).make()


class Labelling:
    """A job that makes the targets of one question in `out`."""

    def __init__(
        self, inputs: "InputTables", schema: object, question: str, out: Folder, output: OutputSettings
    ) -> None:
        from partitioning.schema.files import database_of

        self._inputs = inputs
        self._database = database_of(inputs.schema, schema)
        self._output = output
        self._draft: Folder | None = None
        self.question = self._database.question(question)
        self.out = out
        inputs.refuse_overlap(out)
        self._made_from = self._versions()

    def _versions(self) -> dict[str, Any]:
        """Returns all that decides the labels. Other tables and other questions do not."""
        from partitioning.schema.database import explaining

        database = self._database
        with explaining(database.where(self.question)):
            way = database.way_to_entity(self.question)
        names = {self.question.events, *(link.target for link in way)}
        names |= {link.target for name in names for link in database.way_to_time(name)}
        entries = [database.tables[name] for name in sorted(names)]
        files = [file.identity for entry in entries if entry.url for file in self._inputs.files[entry.url]]
        roles = [[entry.key, entry.time_from, entry.settings.changed(TableSettings)] for entry in entries]
        return {
            "question": fingerprint(dataclasses.asdict(self.question)),
            "version of the tables": fingerprint(files),
            "schema": fingerprint([way, roles]),
        }

    def output_state(self) -> str:
        """Says what would become of the output, or refuses it."""
        return output_state(self.out, TargetsManifest, self._made_from, self._output)

    @contextlib.contextmanager
    def drafted(self) -> Iterator[Folder]:
        """Yields a folder with the targets, to plan a run by. It is temporary unless the output is finished."""
        if self.output_state() == "finished":
            yield self.out
            return
        with tempfile.TemporaryDirectory(prefix="sagepipe-") as name:
            draft = Folder(name)
            with draft.recording() as files:
                manifest = self._write(draft)
            draft.write_json(CLAIM, dataclasses.asdict(Claim(manifest.kind, self._made_from)))
            dataclasses.replace(manifest, contents=files).write(draft)
            self._draft = draft
            try:
                yield draft
            finally:
                self._draft = None

    def make(self) -> Result:
        """Produces the output, from the draft if there is one, and returns the command's result."""
        manifest = produce(self.out, TargetsManifest, self._made_from, self._output, self._stage)
        rows = sum(manifest.split.values())
        return {"path": self.out.url, "question": self.question.name, "rows": rows, **manifest.as_json("split", "task")}

    def _stage(self, staging: StagingArea) -> TargetsManifest:
        if not self._draft:
            return self._write(staging.staged)
        manifest = TargetsManifest.read(self._draft)
        for name in manifest.contents:
            with staging.staged.writing(name) as path:
                shutil.copyfile(self._draft.url_of(name), path)
        return manifest

    def _write(self, out: Folder) -> TargetsManifest:
        from partitioning.schema.opened import OpenDatabase
        from partitioning.schema.questions import write_targets

        manifest = write_targets(OpenDatabase(self._database, self._inputs.files), self.question, out)
        self._inputs.check_unchanged()
        return manifest
