"""Copies the log to Weights & Biases. Its own variables, such as WANDB_MODE and WANDB_ENTITY, apply."""

import contextlib
import importlib.util
import os
import uuid
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ml_collections import ConfigDict

from common.config.values import to_json
from common.io import storage
from common.io.console import log
from common.io.errors import Refusal
from common.runs.logs.writers import scalars

_ID = "wandb_id.txt"  # So that a run that resumes goes on in the same place.
_FINISH_SECONDS = 30  # Well within the two minutes that a scheduler gives a job to stop.


def require_wandb(config: ConfigDict) -> None:
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise Refusal("--wandb_project needs the wandb package: pip install wandb")


class Tracker:
    """A Weights & Biases run. No failure of W&B stops training, whose own log has everything."""

    def __init__(self, workdir: storage.AnyPath, config: ConfigDict) -> None:
        import wandb

        if not (workdir / _ID).exists():
            storage.write_file(workdir / _ID, uuid.uuid4().hex[:16].encode())
        folder = storage.local_folder(config.workdir, "wandb")
        # By default, the end of a job waits for ever for a server that is down.
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_FINISH_SECONDS))
        self._run: Any = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._run = wandb.init(
                project=config.wandb.project,
                name=PurePath(config.workdir).name,
                id=(workdir / _ID).read_text().strip(),
                resume="allow",
                dir=folder.parent,
                config=to_json(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
            # Steps are taken again after a crash, and W&B's own counter can't go back.
            self._run.define_metric("*", step_metric="step")
        except Exception as error:  # Which kinds depends on its version, and an outage can look like a bad key.
            cause = str(error).partition("\n")[0]
            log.warning(
                f"Weights & Biases could not start, so this job logs only to its workdir: {cause}\n"
                "  Unless the service is down, run `wandb login`, or set WANDB_MODE=offline."
            )

    def write(self, step: int, split: str, values: dict[str, Any], set_name: str = "") -> None:
        with self._guarded():
            if self._run:
                self._run.log({"step": step, **scalars(split, values, set_name)})

    def close(self, failed: bool) -> None:
        with self._guarded():
            if self._run:
                self._run.finish(int(failed))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning(f"Weights & Biases failed, and gets no more of this job: {error}. metrics.jsonl has it all.")
