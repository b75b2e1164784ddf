"""Log output of the command line."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since progress bars and callers replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_HANDLER = _StderrHandler()


def configure_logging() -> None:
    """Print chirpmark's records of level INFO and above to standard error."""
    logger = logging.getLogger("chirpmark")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    logger.propagate = False
