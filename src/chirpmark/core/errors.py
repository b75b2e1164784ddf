"""Errors that a user can act on."""

import traceback


class ChirpmarkError(ValueError):
    """A problem the user can fix. Shown without a traceback."""


def format_error(error: BaseException) -> str:
    """Return a one-line message for an input or system error, and the traceback for a bug."""
    if isinstance(error, ChirpmarkError):
        return str(error)
    if isinstance(error, OSError):
        location = f": {error.filename}" if error.filename else ""
        return f"{error.strerror or error}{location}."
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}"
    return "".join(traceback.format_exception(error))
