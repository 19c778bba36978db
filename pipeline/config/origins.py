"""Settings, each with where its value came from."""

import enum
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from partitioning.io import Settings
from pipeline.config.settings import TrainSettings


class Origin(enum.StrEnum):
    """Where the value of a setting came from."""

    FLAG = "flag"
    CONFIG = "config file"
    TUNE = "tune"
    INIT_FROM = "--init-from"
    MODEL = "model"
    LINK = "link"
    TARGETS = "targets"
    BUILT_IN = "built-in"


def origins_of(request: Settings) -> dict[str, Origin]:
    """Returns the origin of each of a request's settings, before any defaults but the built-in ones."""
    origins = {field.name: Origin.BUILT_IN for field in fields(request)}
    origins |= dict.fromkeys(request.given, Origin.FLAG)
    origins |= dict.fromkeys(request.from_config, Origin.CONFIG)
    return origins


@dataclass(frozen=True)
class LayeredSettings:
    """A model's settings while they are resolved, one layer of values after another.

    Attributes:
        settings: The values so far.
        origins: Where each came from, by name.
        fixed: The names of the settings that no default may change.
    """

    settings: TrainSettings
    origins: dict[str, Origin]
    fixed: frozenset[str]

    @classmethod
    def from_request(cls, request: TrainSettings) -> Self:
        return cls(request.subset(TrainSettings), origins_of(request), request.given)

    def with_fixed(self, values: dict[str, Any], origin: Origin) -> Self:
        """Sets `values`, as flags would."""
        return replace(
            self,
            settings=replace(self.settings, **values),
            origins=self.origins | dict.fromkeys(values, origin),
            fixed=self.fixed | frozenset(values),
        )

    def with_defaults(self, values: dict[str, Any], origin: Origin) -> Self:
        """Sets those of `values` that are not fixed. They replace any earlier default."""
        free = {name: value for name, value in values.items() if name not in self.fixed}
        return replace(self.with_fixed(free, origin), fixed=self.fixed)
