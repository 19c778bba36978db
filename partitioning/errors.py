"""The failures that a user can act on. Each prints as one message and has its own exit status."""


class SagepipeError(Exception):
    """A job cannot go on, and trying it again unchanged would not help."""

    exit_status = 1


class InputError(SagepipeError, ValueError):
    """Bad input or usage. The message names the file, the column or id, and the fix."""

    exit_status = 2


class DamagedError(InputError):
    """A file of a finished folder is missing, or is not as it was written."""

    @property
    def problem(self) -> str:
        """The message without its advice."""
        return str(self).partition(" Restore it")[0]


class HeldBackError(SagepipeError):
    """A night failed its checks, and was not published."""

    exit_status = 3


class BusyError(SagepipeError):
    """Another run holds the output."""

    exit_status = 4


def error_for(exit_status: int | None) -> type[SagepipeError]:
    return next((kind for kind in SagepipeError.__subclasses__() if kind.exit_status == exit_status), SagepipeError)
