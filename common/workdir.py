"""The folder that holds a run, and the guard that keeps a second experiment out of it."""

import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.checkpoint import FOLDER
from common.config import differences
from common.errors import Refusal
from common.files import write_atomically
from common.findings import Findings

FORMAT = 1
CONFIG, MODEL, DATA_REPORT = "config.json", "model.json", "data_report.json"

_PACKAGES = ("keel", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
# What a resumed run may change without becoming another experiment. The length is checked apart.
_FREE_FIELDS = (
    *("workdir", "platform", "log_every", "eval_every", "checkpoint_every", "keep_checkpoints"),
    *("max_minutes", "max_skipped_steps", "loader.", "data.root", "data.max_unusable"),
    *("total_step", "num_epoch", "min_step"),
)


class Workdir:
    """Checks at once that the run may use its folder, and writes nothing until asked to."""

    def __init__(self, config: ConfigDict, *, allow_change: bool = False) -> None:
        self.path, self._config, self._allow_change = Path(config.workdir).expanduser(), config, allow_change
        _check_writable(self.path)
        self.resumes = has_checkpoints(self.path)
        if self.resumes:
            self._refuse_changes(self._changed_fields())
        elif (self.path / CONFIG).exists() and not (self.path / MODEL).exists():
            raise Refusal(f"{self.path} holds a {CONFIG} that is not Keel's. Choose another --workdir.")

    def check_same_run(self, assets: dict[str, Any], total_steps: int) -> None:
        """The part of the guard that has to wait until the data is read."""
        if not self.resumes:
            return
        stored = read_model_file(self.path)
        if stored["assets"] != json.loads(json.dumps(assets)):
            raise Refusal(
                f"{self.path} was trained on other symbols or classes than this data has. Choose another "
                f"--workdir; to start from its weights, add --init_from_pretrained_model={self.path}."
            )
        if total_steps < stored["total_steps"]:
            self._refuse_changes([f"  length: {stored['total_steps']:,} -> {total_steps:,} steps"])

    def write_report(self, findings: Findings) -> None:
        self._write(DATA_REPORT, findings.to_json())

    def write_run(self, assets: dict[str, Any], total_steps: int) -> None:
        self._write(MODEL, {"format": FORMAT, "total_steps": total_steps, "assets": assets})
        self._write(CONFIG, {**self._config.to_dict(), "versions": _versions()})

    def _write(self, name: str, data: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / name, json.dumps(data, indent=1, default=str) + "\n")

    def _changed_fields(self) -> list[str]:
        read_model_file(self.path)
        changed = differences(read_json(self.path / CONFIG), self._config)
        return [line for name, line in changed.items() if not name.startswith(_FREE_FIELDS)]

    def _refuse_changes(self, lines: list[str]) -> None:
        if lines and not self._allow_change:
            advice = "  Choose another --workdir, or add --allow_config_change to go on from its checkpoint."
            raise Refusal("\n".join([f"{self.path} holds a run with other settings.", *lines, advice]))


def has_checkpoints(workdir: Path) -> bool:
    return any(step.name.isdigit() for step in (workdir / FOLDER).glob("*"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it is not JSON ({error})"
        raise Refusal(f"can't read {path}: {cause}. Restore it from a copy of the workdir.") from error
    if not isinstance(data, dict):
        raise Refusal(f"{path} is not Keel's. Restore it from a copy of the workdir.")
    return data


def read_model_file(workdir: Path) -> dict[str, Any]:
    stored = read_json(workdir / MODEL)
    if stored.get("format") != FORMAT:
        raise Refusal(
            f"{workdir} has format {stored.get('format')}, and this Keel reads {FORMAT}. Upgrade Keel."
        )
    return stored


def _check_writable(path: Path) -> None:
    nearest = next(folder for folder in [path.absolute(), *path.absolute().parents] if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Refusal(f"can't write {path}: {nearest} is not a writable folder. Choose another --workdir.")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions
