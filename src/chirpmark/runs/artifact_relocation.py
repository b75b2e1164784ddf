"""Repair of MLflow's absolute artifact URIs after a working directory has moved."""

import sqlite3
from contextlib import closing
from pathlib import Path

PROCESS_TAG = "chirpmark.process"
OWNER_TAG = "chirpmark.local_artifacts"

# Each URI column, and the condition that selects an experiment's rows in its table.
_URI_COLUMNS = [
    ("experiments", "artifact_location", "experiment_id = :id"),
    ("runs", "artifact_uri", "experiment_id = :id"),
    ("logged_models", "artifact_location", "experiment_id = :id"),
    *(
        (
            "model_versions",
            column,
            "run_id IN (SELECT run_uuid FROM runs WHERE experiment_id = :id)",
        )
        for column in ("source", "storage_location")
    ),
]


def relocate_artifact_uris(database: Path, root: Path) -> None:
    """Point chirpmark's experiments at `root`, if they moved there with `database`.

    MLflow has no API for this. Other tools' experiments are never changed.
    """
    query = (
        "SELECT experiment_id, artifact_location FROM experiments WHERE artifact_location GLOB ?"
    )
    with closing(sqlite3.connect(database, timeout=60)) as db, db:
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_schema")}
        if "experiments" not in tables:
            return
        for experiment_id, old_uri in db.execute(query, [f"file:/*/{root.name}"]).fetchall():
            if old_uri != root.as_uri() and _has_moved(db, experiment_id, old_uri, root):
                for table, column, condition in (row for row in _URI_COLUMNS if row[0] in tables):
                    db.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                        f" WHERE {condition} AND substr({column}, 1, length(:old)) = :old",
                        {"id": experiment_id, "old": old_uri, "new": root.as_uri()},
                    )


def _has_moved(db: sqlite3.Connection, experiment_id: int, old_uri: str, root: Path) -> bool:
    runs = db.execute(
        "SELECT run_uuid, run_uuid IN (SELECT run_uuid FROM tags WHERE key = ?) FROM runs"
        " WHERE experiment_id = ?",
        [PROCESS_TAG, experiment_id],
    ).fetchall()
    old_root = Path.from_uri(old_uri)
    if any(is_ours and (root / run_id).is_dir() for run_id, is_ours in runs):
        return not (old_root.exists() and old_root.samefile(root))
    # Without artifacts at `root` as evidence, only an experiment that has none to lose is moved.
    query = "SELECT 1 FROM experiment_tags WHERE experiment_id = ? AND key = ?"
    has_owner_tag = db.execute(query, [experiment_id, OWNER_TAG]).fetchone()
    is_own = has_owner_tag or (runs and not old_root.exists() and all(own for _, own in runs))
    return bool(is_own) and not any((old_root / run_id).is_dir() for run_id, _ in runs)
