"""The common type of torch and closed-form models. Importing this module does not import torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from chirpmark.core.arrays import Array
from chirpmark.core.registry import build_component, get_registered_class
from chirpmark.models.closed_form import ClosedFormModel

if TYPE_CHECKING:
    from chirpmark.models.base import Model

type AnyModel = Model | ClosedFormModel


def restore_model(
    settings: Mapping[str, Any],
    input_shape: tuple[int, ...],
    n_classes: int,
    arrays: Mapping[str, Array],
) -> Any:
    """Build a model for inference from its settings and the result of its `get_arrays`."""
    dimensions = {"input_shape": tuple(input_shape), "n_classes": n_classes}
    if issubclass(get_registered_class("model", settings["name"]), ClosedFormModel):
        model = build_component("model", settings, **dimensions)
        model.state = dict(arrays)
        return model

    import torch

    # Weight initialization must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        model = build_component("model", settings, **dimensions)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return model.eval()
