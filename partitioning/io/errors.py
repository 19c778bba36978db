"""The failures that a user can act on. Each prints as one message and has its own exit status."""

import difflib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from partitioning.io.redaction import redacted


def flag(name: str) -> str:
    """Returns the command-line flag of a setting. A Python keyword such as `from_` loses its underscore."""
    return "--" + name.rstrip("_").replace("_", "-")


@dataclass(frozen=True)
class Flag:
    """A setting that an error mentions. It prints as its flag, unless the user gave it under another name."""

    name: str

    def __str__(self) -> str:
        return flag(self.name)


class SagepipeError(Exception):
    """A failure with a message for the user. Trying the job again unchanged would not help.

    It keeps the parts of its message, so a caller that knows more can say so without searching the text.

    Args:
        parts: What is wrong. They are joined with nothing between them.
        advice: What to do about it, if a caller may want to leave that out.
    """

    exit_status = 1

    def __init__(self, *parts: str | Flag, advice: str = "") -> None:
        self.parts = tuple(part if isinstance(part, Flag) else redacted(part) for part in parts)
        self.advice = redacted(advice)
        super().__init__(f"{self.problem} {self.advice}" if advice else self.problem)

    @property
    def problem(self) -> str:
        """The message without its advice."""
        return "".join(map(str, self.parts))

    def within(self, where: str, spellings: Mapping[str, str] | None = None) -> Self:
        """Returns the same error, as one of some place.

        Args:
            where: Starts the message, such as a schema's file and entry.
            spellings: What some settings are called in that place, by their names.
        """
        spellings = spellings or {}
        parts = [spellings.get(part.name, part) if isinstance(part, Flag) else part for part in self.parts]
        return type(self)(f"{where}: ", *parts, advice=self.advice)

    def without_flags(self) -> Self:
        """Returns the same error without the sentences from its first `Flag` on, for a caller that takes no flags."""
        words = list(itertools.takewhile(lambda part: isinstance(part, str), self.parts))
        whole_sentences, _, _ = "".join(map(str, words)).rpartition(". ")
        if len(words) == len(self.parts) or not whole_sentences:
            return self
        return type(self)(f"{whole_sentences}.")

    def with_advice(self, advice: str) -> Self:
        """Returns the same error, with one more sentence on what to do."""
        return type(self)(*self.parts, advice=f"{self.advice} {advice}".strip())


class InputError(SagepipeError, ValueError):
    """Bad input or usage. The message names the file, the column or id, and the fix."""

    exit_status = 2


class DamagedError(InputError):
    """A file of a finished folder is missing, or is not as it was written."""


class UnfitSettingsError(SagepipeError):
    """Training failed in a way that other settings may avoid: it diverged, or the GPU's memory ran out."""


class HeldBackError(SagepipeError):
    """A night failed its checks, and was not published."""

    exit_status = 3


class BusyError(SagepipeError):
    """Another run holds the output."""

    exit_status = 4


def error_for(exit_status: int | None) -> type[SagepipeError]:
    """Returns the error class that has an exit status, for passing on the failure of a submitted job."""
    kinds = (InputError, HeldBackError, BusyError)
    return next((kind for kind in kinds if kind.exit_status == exit_status), SagepipeError)


def listed(names: list[str], most: int = 20) -> str:
    """Joins up to `most` names for a message, and says how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """Returns a question that names the known word nearest to a misspelt one, if any is near."""
    close = difflib.get_close_matches(word, known, 1)
    return f"Is it '{close[0]}'?" if close else otherwise
