"""Composition of `conf/` with overrides, isolated from any Hydra state of the caller."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from chirpmark.core.errors import ChirpmarkError
from chirpmark.runs.tracking_store import reject_password
from chirpmark.training.config_source import FileConfigSource

type AnyPath = str | os.PathLike[str]

_PACKAGE = Path(__file__).parents[1]
# A wheel contains `conf`; a checkout has it at its root.
CONFIG_DIRECTORY = (_PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]) / "conf"
_PATH_OVERRIDE = re.compile(
    r"(\+*(?:[\w.]*[._]path|paths\.\w+|bundle|resume|hydra\.\w+\.dir)=)([^'\"].*)", re.DOTALL
)
_UNQUOTED_LIST = re.compile(r"\[([^\[\]'\"]+)\]")
_YAML_ERRORS = YAMLError, UnicodeDecodeError


class HydraPassthroughError(BaseException):
    """Carries its cause past Hydra, which would reword it, or in a callback only warn."""


@contextmanager
def isolate_hydra() -> Iterator[None]:
    """Give a block its own Hydra singletons and resolvers. Config errors raise `ChirpmarkError`."""
    Plugins.instance()
    with (
        patch.dict(SourcesRegistry.instance().types, file=FileConfigSource),
        patch.dict(BaseContainer._resolvers),
        patch.dict(Singleton._instances),
    ):
        for singleton in GlobalHydra, HydraConfig, JobRuntime, version.VersionBase:
            Singleton._instances.pop(singleton, None)
        version.setbase("1.3")
        try:
            yield
        except BaseException as error:
            cause = error.__cause__ or error if isinstance(error, HydraPassthroughError) else error
            if isinstance(cause, (HydraException, OmegaConfBaseException, *_YAML_ERRORS)):
                raise ChirpmarkError(_format_config_error(cause)) from None
            raise cause from cause.__cause__


def create_hydra(config_directory: AnyPath | None) -> Hydra:
    """Return a Hydra that also searches `config_directory`. Call it within `isolate_hydra`."""
    search_path = create_config_search_path(str(CONFIG_DIRECTORY))
    if config_directory is not None:
        directory = Path(config_directory).expanduser().absolute()
        if not directory.is_dir():
            raise ChirpmarkError(f"config_directory={str(config_directory)!r} is not a directory.")
        search_path.prepend("user", f"file://{directory}", SearchPathQuery(provider="schema"))
    return Hydra("train", ConfigLoaderImpl(search_path))


def compose_config(hydra: Hydra, overrides: Sequence[str]) -> DictConfig:
    """Return the config of a single run, with its `hydra` node."""
    arguments = prepare_arguments(overrides)
    return hydra.compose_config("config", arguments, RunMode.RUN, from_shell=False)


def compose_settings(
    overrides: Sequence[str], config_directory: AnyPath | None = None
) -> dict[str, Any]:
    """Return `conf/config.yaml` with `overrides`, resolved to plain containers."""
    with isolate_hydra():
        config = compose_config(create_hydra(config_directory), overrides)
        config.hydra.runtime.output_dir = str(Path.cwd())
        HydraConfig.instance().set_config(config)
        return resolve_settings(OmegaConf.masked_copy(config, [k for k in config if k != "hydra"]))  # type: ignore[misc]


def resolve_settings(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def prepare_arguments(arguments: Sequence[str]) -> list[str]:
    """Reject a password, which Hydra would print and save, and quote paths."""
    for argument in arguments:
        if not isinstance(argument, str):
            raise ChirpmarkError(f"Each override must be a KEY=VALUE string; got {argument!r}.")
        if "tracking" in argument.partition("=")[0]:
            reject_password(argument)
    return [*map(_quote_paths, arguments)]


def quote_value(value: AnyPath) -> str:
    """Return `value` as a string literal of Hydra's override grammar."""
    return QuotedString(os.fspath(value), Quote.single).with_quotes()


def _quote_paths(argument: str) -> str:
    """Quote paths that Hydra's grammar would reject, or would parse as a sweep or a number."""
    match = _PATH_OVERRIDE.fullmatch(argument)
    if not match or "${" in argument or match[2] == "null":
        return argument
    key, value = match.groups()
    if not os.path.lexists(value) and not key.startswith("hydra."):
        if items := _UNQUOTED_LIST.fullmatch(value):
            return f"{key}[{','.join(quote_value(item.strip()) for item in items[1].split(','))}]"
        with suppress(HydraException):
            OverridesParser.create().parse_override(argument)
            return argument
    return key + quote_value(value)


def _format_config_error(error: BaseException) -> str:
    text = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, OverrideParseException):
        key = error.override.partition("=")[0]
        return (
            f"Cannot parse override {error.override!r}. Expected KEY=VALUE. A value with commas, "
            f"= or accents needs both shell and Hydra quotes: \"{key}='a value, with é'\"."
        )
    if isinstance(error, _YAML_ERRORS):
        return f"A config file is not valid YAML in UTF-8: {text}"
    has_cause = error.__cause__ and "Could not override" not in text
    return f"{text} ({error.__cause__})" if has_cause else text
