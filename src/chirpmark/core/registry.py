"""Classes by name. Configs and bundles hold a name and JSON arguments, never an import path."""

import inspect
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from chirpmark.core.errors import ChirpmarkError
from chirpmark.core.validation import require_choice

_PACKAGES = {
    "dataset": "datasets",
    "align": "stages",
    "preproc": "stages",
    "spec": "stages",
    "selector": "stages",
    "model": "models",
    "loss": "models",
    "gallery": "galleries",
}
_classes: dict[str, dict[str, type]] = {kind: {} for kind in _PACKAGES}


def register[T: type](kind: str, name: str) -> Callable[[T], T]:
    """Return a class decorator that registers a component.

    Parameters
    ----------
    kind : {"dataset", "align", "preproc", "spec", "selector", "model", "loss", "gallery"}
        The config group.
    name : str
        The value of `name:` that selects the class in that group. Bundles store it.
    """
    require_choice("A registered class's kind", kind, *_PACKAGES)

    def add_class(cls: T) -> T:
        _classes[kind][name] = cls
        return cls

    return add_class


def get_registered_class(kind: str, name: str) -> Any:
    """Return the built-in class `name`, or else one from a `chirpmark.plugins` entry point."""
    # The module of that name comes first, so that a closed-form model loads without torch.
    if name.isidentifier() and find_spec(module := f"chirpmark.{_PACKAGES[kind]}.{name}"):
        import_module(module)
    if name not in _classes[kind]:
        _import_package(_PACKAGES[kind])
    if name not in _classes[kind]:
        _import_plugins()
    if name not in _classes[kind]:
        raise ChirpmarkError(
            f"Unknown {kind}.name={name!r}. Valid names: {', '.join(sorted(_classes[kind]))}. "
            "If it comes from a plugin, install that package."
        )
    return _classes[kind][name]


def build_component(kind: str, settings: Mapping[str, Any], **extra: Any) -> Any:
    """Instantiate the class `settings["name"]` with the other settings as its arguments.

    The instance's `settings` attribute includes the default values, so that a stored component
    keeps its meaning when a default changes.
    """
    cls, arguments = resolve_component(kind, settings, **extra)
    instance = cls(**arguments | extra)
    instance.settings = {"name": settings["name"]} | arguments
    return instance


def resolve_component(
    kind: str, settings: Mapping[str, Any], **extra: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the class and its arguments, with JSON defaults added and `extra` excluded."""
    arguments = dict(settings)
    name = arguments.pop("name", None)
    cls = get_registered_class(kind, str(name))
    _validate_arguments(kind, cls, arguments, extra)
    defaults = {
        key: parameter.default
        for key, parameter in _get_signature(cls).parameters.items()
        if key not in extra and isinstance(parameter.default, str | int | float | tuple | None)
    }
    return cls, defaults | arguments


def instantiate_class(config_key: str, cls: Any, arguments: Mapping[str, Any]) -> Any:
    """`cls(**arguments)`, with a `ChirpmarkError` for an unknown or missing parameter."""
    _validate_arguments(config_key, cls, arguments, {})
    return cls(**arguments)


def _validate_arguments(
    config_key: str, cls: Any, arguments: Mapping[str, Any], extra: Mapping[str, Any]
) -> None:
    signature = _get_signature(cls)
    try:
        signature.bind(**{**arguments, **extra})
    except TypeError as error:
        valid_names = ", ".join(name for name in signature.parameters if name not in extra)
        raise ChirpmarkError(
            f"Invalid {config_key} settings: {error}. Valid parameters: {valid_names or 'none'}."
        ) from None


def _get_signature(cls: Any) -> inspect.Signature:
    # A plugin's annotations may name what only its type checker imports.
    return inspect.signature(cls, annotation_format=Format.FORWARDREF)


@cache
def _import_package(package: str) -> None:
    parent = import_module(f"chirpmark.{package}")
    for module in pkgutil.iter_modules(parent.__path__):
        import_module(f"{parent.__name__}.{module.name}")


@cache
def _import_plugins() -> None:
    for plugin in entry_points(group="chirpmark.plugins"):
        plugin.load()
