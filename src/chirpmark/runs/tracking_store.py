"""The MLflow tracking store: a server, or an SQLite database in the working directory."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from chirpmark.core.atomic import atomic_path
from chirpmark.core.errors import ChirpmarkError
from chirpmark.runs.artifact_relocation import OWNER_TAG, relocate_artifact_uris

if TYPE_CHECKING:
    from mlflow import MlflowClient

ARTIFACT_DIRECTORY = "mlartifacts"
_SQLITE_URI = re.compile(r"sqlite:///(?P<path>.*?)(?P<query>\?\w+=[^/]*)?", re.DOTALL)
_PASSWORD = re.compile(r"(://[^/:@\s]*:)\S+@|(\b(?:password|pwd|token)=)[^&\s]+", re.IGNORECASE)


def redact_passwords(text: str) -> str:
    """Replace the password or token of every URI in `text` with asterisks."""
    return _PASSWORD.sub(lambda match: f"{match[1]}***@" if match[1] else f"{match[2]}***", text)


def reject_password(text: object) -> None:
    if redact_passwords(str(text)) != str(text):
        raise ChirpmarkError(
            "tracking.uri contains a password, which Hydra would print and save. Set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_URI."
        )


def resolve_uri(configured_uri: str | None) -> str:
    """Return the tracking URI. That of an SQLite database gets an absolute path."""
    uri = str(configured_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db")
    if match := _SQLITE_URI.fullmatch(uri):
        return _format_sqlite_uri(Path(unquote(match["path"])).absolute()) + (match["query"] or "")
    return uri


def is_remote(uri: str) -> bool:
    return not _SQLITE_URI.fullmatch(uri)


def connect_store(uri: str, experiment: str) -> tuple[MlflowClient, str]:
    """Return a client and the ID of `experiment`, creating the database and it if necessary."""
    from mlflow import MlflowClient

    try:
        if not (match := _SQLITE_URI.fullmatch(uri)):
            client = MlflowClient(uri)
            return client, _ensure_experiment(client, experiment, None)
        database = Path(unquote(match["path"])).absolute()
        artifact_root = database.with_name(ARTIFACT_DIRECTORY)
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{database}.lock"):
            if not database.exists():
                _create_database(database)
            # This also fails at once on an unreadable file, which MLflow would retry for minutes.
            relocate_artifact_uris(database, artifact_root)
            client = MlflowClient(resolve_uri(uri))
            return client, _ensure_experiment(client, experiment, artifact_root)
    except Exception as error:
        message = f"Cannot open the MLflow store tracking.uri={uri}: {get_root_cause(error)}."
        raise ChirpmarkError(redact_passwords(message)) from None


def get_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost exception in the chain of `error`."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return redact_passwords(str(error).strip().partition("\n")[0] or type(error).__name__)[:300]


def _format_sqlite_uri(database: Path) -> str:
    """SQLAlchemy percent-decodes the path, and ends it at a question mark."""
    return "sqlite:///" + re.sub("[%?]", lambda match: quote(match[0]), str(database))


def _create_database(database: Path) -> None:
    """Create the schema atomically, because MLflow cannot open a partly created one."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with atomic_path(database) as partial:
        store = SqlAlchemyStore(_format_sqlite_uri(partial), database.with_name("mlruns").as_uri())
        # Windows cannot rename an open file.
        store.engine.dispose()


def _ensure_experiment(client: MlflowClient, name: str, artifacts: Path | None) -> str:
    from mlflow.exceptions import MlflowException

    if not client.get_experiment_by_name(name):
        try:
            tags = {"mlflow.experimentKind": "custom_model_development"}
            tags |= {OWNER_TAG: "true"} if artifacts else {}
            client.create_experiment(name, artifacts.as_uri() if artifacts else None, tags)
        except MlflowException as error:
            # A concurrent job may have created it.
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment
    if experiment.lifecycle_stage != "active":
        raise ChirpmarkError(f"tracking.experiment={name!r} was deleted; choose another name")
    return str(experiment.experiment_id)
