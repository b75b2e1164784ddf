"""The model of closed-form methods in which the gallery classifies."""

from chirpmark.core.registry import register
from chirpmark.models.closed_form import ClosedFormModel


@register("model", "identity")
class Identity(ClosedFormModel):
    """The embedding is the flattened input, and there is no head."""
