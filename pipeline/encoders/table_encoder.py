"""All the column encoders of one node type or relation. The order of a row's inputs is decided here alone."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.encoding import Encoding
from partitioning.io import InputError
from pipeline.config.registry import ENCODERS, resolve
from pipeline.encoders.column_encoder import FIRST_LAYER_STAGES, ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.runtime.process_group import ProcessGroup


class TableEncoder:
    """Puts the outputs of a table's column encoders side by side.

    Attributes:
        kinds: An encoder for each kind of column, by its name in `ENCODERS`. Some may have no outputs.
    """

    def __init__(self, schema: ColumnSchema, encoding: Encoding) -> None:
        self.schema = schema
        self.encoding = encoding
        states = encoding.states()
        for kind in states:
            if kind not in ENCODERS:
                raise InputError(f"The model reads columns of the kind {kind!r}, which this sagepipe does not have.")
        self.kinds: dict[str, ColumnEncoder] = {}
        for kind in ENCODERS:
            if kind in states:
                self.kinds[kind] = resolve(ENCODERS, kind).build(schema, states[kind])
        self._by_stage: dict[Stage, list[ColumnEncoder]] = {stage: [] for stage in Stage}
        for encoder in self.kinds.values():
            if encoder.names:
                self._by_stage[encoder.stage].append(encoder)

    def encoders(self, *stages: Stage) -> list[ColumnEncoder]:
        """Returns the encoders that have outputs, in their order. Without `stages`, those of the first layer."""
        return [encoder for stage in stages or FIRST_LAYER_STAGES for encoder in self._by_stage[stage]]

    def names(self, *stages: Stage) -> list[str]:
        """Returns the user's name for each input of some stages, or of the first layer."""
        return [name for encoder in self.encoders(*stages) for name in encoder.names]

    def width(self, *stages: Stage) -> int:
        return sum(len(encoder.names) for encoder in self.encoders(*stages))

    def encode(self, stage: Stage, columns: Columns) -> Tensor:
        """Returns the outputs of one stage, which must have some, before any scaling."""
        if stage == Stage.TIMED:
            columns = self._without_future(columns)
        parts = [encoder(columns) for encoder in self._by_stage[stage]]
        return join_columns(parts)

    def fit(self, sample: Columns, group: ProcessGroup, *stages: Stage) -> None:
        """Fits the encoders of some stages, or of all, to what training has sampled. A collective."""
        sample = self._without_future(sample)
        for encoder in self.encoders(*stages):
            encoder.fit(sample, group)

    def known_ages(self, ages: Tensor) -> Tensor:
        """Returns ages with NaN for those that the model may not know."""
        if self.schema.future_dates:
            return ages
        return ages.masked_fill(ages <= 0, torch.nan)

    def _without_future(self, columns: Columns) -> Columns:
        if columns.ages is None:
            return columns
        return replace(columns, ages=self.known_ages(columns.ages))

    @property
    def is_profiled(self) -> bool:
        return any(encoder.is_profiled for encoder in self.kinds.values())

    def profile(self, columns: Columns) -> tuple[list[str], list[np.ndarray]]:
        """Returns the names of the columns that a night is checked by, and each encoder's values for them."""
        names = []
        values = []
        for encoder in self.kinds.values():
            if encoder.is_profiled:
                its_names, its_values = encoder.profile(columns)
                names += its_names
                values.append(its_values)
        return names, values


def choose_encoding(table: TrainingTable) -> Encoding:
    """Asks every kind of column what it makes of a table. A collective."""
    encoding = Encoding.from_states({kind: resolve(ENCODERS, kind).choose(table) for kind in ENCODERS})
    other_width = TableEncoder(table.schema, encoding).width(Stage.STORED) - encoding.width(len(table.schema.numbers))
    return replace(encoding, other_width=other_width)


def join_columns(parts: list[Tensor]) -> Tensor:
    """Puts tensors side by side. A single one is not copied."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.to(parts[0].device) for part in parts], -1)
