"""The folder that holds a run, and the guard that keeps a second experiment out of it.

Every process has a `Workdir`, but only the leader's touches the disk, which the rest need not share.
"""

import contextlib
import gzip
import json
import zlib
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict

from common import cluster
from common.config import trust
from common.config.changes import training_changes
from common.config.upgrades import upgraded
from common.config.values import to_json, with_pieces
from common.data.examples import ExampleIndex
from common.data.findings import Findings
from common.io import json_checks, storage
from common.io.console import count, log
from common.io.errors import Refusal
from common.runs import provenance, validation
from common.runs.checkpoint import FORMAT, Checkpoints, require_format
from common.runs.lock import Lock

CONFIG = "config.json"
MODEL = "model.json"
DATA_REPORT = "data_report.json"
EXAMPLES = "examples.jsonl.gz"
REPORT = "report.html"
WEIGHTS = "weights.safetensors"  # Only an export has it.


class Workdir:
    """Entering it takes the lock, and checks that the config is that of any run already there."""

    # Only the leader has these two, once it has entered.
    path: storage.AnyPath
    lock: Lock

    def __init__(self, config: ConfigDict, *, allow_change: bool = False) -> None:
        self._config = config
        self.allow_change = allow_change
        self.stored: dict[str, Any] = {}  # The contents of model.json, if there is a run to resume.
        self.examples = ExampleIndex()
        self._provenance: dict[str, Any] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        leader_config = cluster.from_leader(lambda: json.loads(_encode(to_json(self._config))))
        changed = self._training_changes(with_pieces(leader_config))
        if changed:
            raise Refusal("\n".join(["this process has other settings than process 0.", *changed]))
        with contextlib.ExitStack() as cleanup:
            self.stored = cluster.from_leader(lambda: self._open(cleanup))
            self._cleanup = cleanup.pop_all()
        digest = self.stored.get("examples", "")
        self.examples = ExampleIndex(digest, self._read_examples, self._refuse_changes, self.allow_change)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def has_other_examples(self) -> bool:
        """Whether the run goes on with other data, as --allow_config_change lets it."""
        return bool(self.stored) and self.stored["examples"] != self.examples.digest

    def check_same_run(self, assets: dict[str, Any], total_steps: int) -> None:
        """Refuses to resume with other assets or fewer steps, which are known only once the data is read."""
        if not self.stored:
            return
        if self.stored["assets"] != json.loads(json.dumps(assets)):
            name = self._config.workdir
            raise Refusal(
                f"{name} was trained on other symbols, classes or feature statistics than this run has. Choose another "
                f"--workdir; to start from its weights, add --init_from_pretrained_model={name}."
            )
        if total_steps < self.stored["total_steps"]:
            self._refuse_changes([f"  length: {self.stored['total_steps']:,} -> {total_steps:,} steps"])

    @cluster.leader_only
    def write_report(self, findings: Findings) -> None:
        """Writes data_report.json."""
        self.lock.check(look=True)
        storage.write_file(self.path / DATA_REPORT, _encode(findings.to_json()))

    @cluster.leader_only
    def write_run(self, **facts: Any) -> None:
        """Writes the index of examples, model.json with these `facts`, and config.json."""
        contents = self.examples.contents()
        if contents:
            storage.write_file(self.path / EXAMPLES, contents)
        self.write_model(**facts)

    @cluster.leader_only
    def write_model(self, **facts: Any) -> None:
        """Writes model.json and config.json, which the model needs beside its checkpoints."""
        storage.write_file(self.path / MODEL, _encode({"format": FORMAT, "examples": self.examples.digest, **facts}))
        storage.write_file(self.path / CONFIG, _encode(to_json(self._config) | self._provenance))

    def _open(self, cleanup: contextlib.ExitStack) -> dict[str, Any]:
        """Takes the lock. Returns the contents of model.json if there is a run to resume, and otherwise {}."""
        self._provenance = provenance.describe(self._config)  # Now, since the user may go on editing.
        self.path = storage.open_path(self._config.workdir)
        if isinstance(self.path, Path):
            _make_folder(self.path, cleanup)
        self.lock = cleanup.enter_context(Lock(self.path))
        storage.remove_drafts(self.path)
        checkpoints = Checkpoints(self.path)
        steps = checkpoints.steps()
        if steps:
            stored = read_model_file(self.path)
            with json_checks.checking(self.path / MODEL):
                validation.check_run(stored)
            config = read_config(self.path / CONFIG, self.path)
            for earlier in filter(None, map(checkpoints.own_config, steps)):  # The end of the run may open any.
                read_config(earlier, self.path)
            self._refuse_other_adapters(config)
            self._refuse_changes(self._training_changes(config))
            source = self._config.init_from_pretrained_model
            if source not in ("", config["init_from_pretrained_model"]):
                raise Refusal(
                    f"{self.path} holds a run, which would go on from its checkpoint and not from {source}.\n"
                    "  Choose another --workdir, or name the weights as that run did: they need not be there still."
                )
            return stored
        if (self.path / WEIGHTS).exists():
            raise Refusal(
                f"{self.path} holds an exported model. Choose another --workdir; "
                f"to start from its weights, add --init_from_pretrained_model={self.path}."
            )
        if (self.path / CONFIG).exists() and not (self.path / MODEL).exists():
            raise Refusal(f"{self.path} holds a {CONFIG} that is not Keel's. Choose another --workdir.")
        return {}

    def _read_examples(self) -> str:
        def read() -> str:
            try:
                return gzip.decompress((self.path / EXAMPLES).read_bytes()).decode()
            except (OSError, EOFError, zlib.error):
                return ""  # Every example is then new.

        return cluster.from_leader(read)

    def _training_changes(self, other: dict[str, Any]) -> list[str]:
        return list(training_changes(other, self._config).values())

    def _refuse_other_adapters(self, stored: dict[str, Any]) -> None:
        """Not even --allow_config_change can give the checkpoint's adapters another shape, scale or place."""
        changed = training_changes(stored, self._config)
        lines = [line for name, line in changed.items() if name.startswith("lora.") or name == "freeze"]
        if lines and (stored["lora"]["rank"] or self._config.lora.rank):
            name = self._config.workdir
            advice = f"  Choose another --workdir; to start from its weights, add --init_from_pretrained_model={name}."
            raise Refusal("\n".join([f"{name} holds a run whose adapters can't change as it resumes.", *lines, advice]))

    def _refuse_changes(self, lines: list[str]) -> None:
        if lines and not self.allow_change:
            advice = "  Choose another --workdir, or add --allow_config_change to go on from its checkpoint."
            raise Refusal("\n".join([f"{self._config.workdir} holds a run with other settings.", *lines, advice]))


def make_batch_global(config: ConfigDict, devices: int) -> None:
    """Multiplies a batch size for each device by the devices that the run started on, so a resume keeps it."""

    def first_devices() -> int:
        path = storage.open_path(config.workdir)
        if not Checkpoints(path).steps():
            return devices
        return read_config(path / CONFIG, path).get("batch_devices", devices)

    devices = cluster.from_leader(first_devices)
    log.info(f"In this recipe --batch_size is for each device. The run is sized for {count(devices, 'device')}.")
    with config.unlocked():
        config.update(batch_size=config.batch_size * devices, batch_per_device=False, batch_devices=devices)


def read_json(path: storage.AnyPath) -> dict[str, Any]:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}. Restore it from a copy of the workdir.") from error
    with json_checks.checking(path):
        return json_checks.parse(contents)


def read_config(path: storage.AnyPath, folder: storage.AnyPath) -> dict[str, Any]:
    """A config.json of the model in `folder`: with today's fields, checked, and naming no code that may not run."""
    config = upgraded(read_json(path))
    with json_checks.checking(path):
        validation.check_config(config)
    for name, admitted in trust.admit_classes(folder, config).items():
        section, field = name.split(".")
        config[section][field] = admitted
    return config


def read_model_file(workdir: storage.AnyPath) -> dict[str, Any]:
    """The checked contents of a workdir's or an export's model.json."""
    stored = read_json(workdir / MODEL)
    with json_checks.checking(workdir / MODEL):
        json_checks.require_like(stored, {"format": 0})
        require_format(stored["format"], workdir)
        json_checks.require_like(stored, {"assets": {}})
        json_checks.require_like_where_given(stored, {"total_steps": 0})
        if (workdir / WEIGHTS).exists() and not Checkpoints(workdir).steps():
            json_checks.require_like(stored, {"weights_sha256": ""})
    return stored


def _make_folder(path: Path, cleanup: contextlib.ExitStack) -> None:
    """Makes the folder. `cleanup` removes it again if it is still empty, as it is after a refusal."""

    def remove_if_empty() -> None:
        with contextlib.suppress(OSError):
            path.rmdir()

    try:
        if not path.is_dir():
            path.mkdir(parents=True, exist_ok=True)
            cleanup.callback(remove_if_empty)
    except OSError as error:
        raise Refusal(f"can't make the folder {path}: {error.strerror}. Choose another --workdir.") from error


def _encode(data: dict[str, Any]) -> bytes:
    return (json.dumps(data, indent=1, default=str) + "\n").encode()
