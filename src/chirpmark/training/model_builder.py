"""Construction of the model that a config specifies. Only a network's class imports torch."""

from typing import Any

from chirpmark.core.registry import (
    build_component,
    get_registered_class,
    instantiate_class,
    resolve_component,
)
from chirpmark.evaluation.metrics import encode_labels
from chirpmark.models.closed_form import ClosedFormModel, to_real_array
from chirpmark.models.interface import AnyModel
from chirpmark.training.config import ExperimentConfig
from chirpmark.training.preprocessing import TrainingData


def is_torch_model(settings: dict[str, Any]) -> bool:
    return not issubclass(get_registered_class("model", str(settings.get("name"))), ClosedFormModel)


def validate_model_settings(config: ExperimentConfig) -> None:
    """Raise for invalid settings before preprocessing, while the input shape is still unknown."""
    model_class, arguments = resolve_component("model", config.model, input_shape=(), n_classes=0)
    model_class.check(**arguments)
    build_component("gallery", config.gallery)
    if config.fit:
        from chirpmark.models.masks import Masks

        instantiate_class("augment.masks", Masks, config.masks)
        build_component("loss", config.fit.loss)


def build_model(config: ExperimentConfig, data: TrainingData) -> Any:
    """Initialize the model from `config.seed`, and fit its closed-form parts."""
    if is_torch_model(config.model):
        import torch

        torch.manual_seed(config.seed)
    shape = to_real_array(data.train.data[:1]).shape[1:]
    model = build_component("model", config.model, input_shape=shape, n_classes=len(data.devices))
    model.prepare(data.train.data)
    model.fit_arrays(data.train.data, encode_labels(data.train.columns["label"], data.devices))
    return model


def fit_closed_form_model(config: ExperimentConfig, data: TrainingData) -> AnyModel:
    """Build and fit a model whose `model.fit` is null."""
    model: AnyModel = build_model(config, data)
    return model if isinstance(model, ClosedFormModel) else model.eval()
