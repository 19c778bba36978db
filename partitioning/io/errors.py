"""The failures that a user can act on. Each prints as one message and has its own exit status."""

from partitioning.io.redaction import redacted


class SagepipeError(Exception):
    """A failure with a message for the user. Trying the job again unchanged would not help."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))


class InputError(SagepipeError, ValueError):
    """Bad input or usage. The message names the file, the column or id, and the fix."""

    exit_status = 2


class DamagedError(InputError):
    """A file of a finished folder is missing, or is not as it was written."""

    @property
    def problem(self) -> str:
        """The message without its advice on how to mend the file."""
        return str(self).partition(" Restore it")[0]


class HeldBackError(SagepipeError):
    """A night failed its checks, and was not published."""

    exit_status = 3


class BusyError(SagepipeError):
    """Another run holds the output."""

    exit_status = 4


def error_for(exit_status: int | None) -> type[SagepipeError]:
    """Returns the error class that has an exit status, for passing on the failure of a submitted job."""
    return next((kind for kind in SagepipeError.__subclasses__() if kind.exit_status == exit_status), SagepipeError)


def listed(names: list[str], most: int = 20) -> str:
    """Joins up to `most` names for a message, and says how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
