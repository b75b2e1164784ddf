"""Unicode normalization, terminal escaping and natural sort order."""

import os
import re
import unicodedata


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form, with undecodable bytes escaped."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def escape_control_characters(text: object) -> str:
    """Escape non-printable characters, so that a terminal does not interpret them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def get_natural_sort_key(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a case-insensitive sort key that orders digit sequences numerically."""
    parts = re.split(r"([0-9]+)", name.casefold())
    digits = [part.lstrip("0") for part in parts]
    return [(len(digits[i]), digits[i]) if i % 2 else part for i, part in enumerate(parts)], name
