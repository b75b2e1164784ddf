"""Parameter validation."""

from numbers import Integral, Real

from chirpmark.core.errors import ChirpmarkError


def require_int(name: str, value: object, low: int, high: int) -> None:
    """Raise `ChirpmarkError` unless `value` is an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ChirpmarkError(f"{name} must be an integer from {low} to {high}; got {value!r}.")


def require_number(name: str, value: object, low: float, high: float) -> None:
    """Raise `ChirpmarkError` unless `value` is a real number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ChirpmarkError(f"{name} must be a number from {low:g} to {high:g}; got {value!r}.")


def require_choice(name: str, value: object, *choices: object) -> None:
    """Raise `ChirpmarkError` unless `value` is one of `choices`."""
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise ChirpmarkError(f"{name} must be one of {listed}; got {value!r}.")
