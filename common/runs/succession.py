"""Deals with the files that an earlier job left in the workdir, so that none is taken for this job's.

Only the leader calls these functions.
"""

import uuid
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from common.config import changes
from common.config.upgrades import upgraded
from common.io import storage
from common.io.console import count, log
from common.io.errors import Refusal
from common.runs import averaging
from common.runs.checkpoint import OWES_EVALUATION, RECORD, Checkpoints
from common.runs.workdir import CONFIG, EXAMPLES, MODEL, REPORT, Workdir, read_json

_DECODER = "decoder"
_DECODER_RECORD = "decoder.json"
_EVENTS = "events.out.tfevents."
_WANDB_ID = "wandb_id.txt"


def clear_earlier_run(path: storage.AnyPath) -> None:
    """Clears the workdir for a run that starts afresh. A decoder may have taken hours to tune, so it is renamed."""
    with storage.writing(path):
        Checkpoints(path).remove_base()
        if (path / _DECODER / _DECODER_RECORD).exists():
            name = f"{_DECODER}-earlier-{uuid.uuid4().hex[:6]}"
            storage.move_folder(path / _DECODER, name)
            log.warning(f"{path / _DECODER} is not this run's, so it is now {path / name}.")
        if not (path / MODEL).exists():  # Files with the names below are then the user's own.
            return
        files: list[Any] = list(path.iterdir())
        for file in files:
            if file.name in (averaging.RECORD, REPORT, EXAMPLES, _WANDB_ID) or file.name.startswith(_EVENTS):
                storage.remove_file(file)


def require_steps_to_change(workdir: Workdir, config: ConfigDict, step: int) -> None:
    """Refuses changed model settings for a run that has no step left after the checkpoint of `step`."""
    trained = Checkpoints(workdir.path).own_config(step) or workdir.path / CONFIG
    lines = changes.model_changes(upgraded(read_json(trained)), config)
    if lines:
        headline = f"{workdir.path} has taken all its {count(step, 'step')}, so none would train with the new settings."
        raise Refusal(
            "\n".join([headline, *lines, "  Raise --total_step or --num_epoch, or choose another --workdir."])
        )


def require_readable_scores(workdir: Workdir, headline: Callable[[dict[str, Any]], str]) -> None:
    """Refuses a checkpoint whose metrics the scorer's `headline` can't read. Only it knows which it needs."""
    checkpoints = Checkpoints(workdir.path)
    for step in checkpoints.scored():
        try:
            headline(checkpoints.notes(step)["metrics"])
        except (LookupError, TypeError, ValueError) as error:
            record = checkpoints.folder / str(step) / RECORD
            raise Refusal(f"the metrics in {record} are damaged ({error!r}). Restore it from a copy.") from error


def adopt_checkpoints(workdir: Workdir, config: ConfigDict) -> None:
    """For a run that resumes: drops the checkpoints' scores if the data or the settings have made them void.

    Call it before the new config.json is written, since it compares with the old one.
    """
    checkpoints = Checkpoints(workdir.path)
    old = upgraded(read_json(workdir.path / CONFIG))
    if changes.training_changes(old, config):
        with storage.reading(workdir.path / CONFIG):
            checkpoints.keep_config((workdir.path / CONFIG).read_bytes())
    other_model = bool(changes.model_changes(old, config))
    if not (other_model or workdir.has_other_examples or changes.changes_scoring(old, config)):
        return
    storage.remove_file(workdir.path / averaging.RECORD)
    for step in checkpoints.steps():
        notes = checkpoints.notes(step)
        if "score" in notes or notes.get(OWES_EVALUATION):
            # Weights that were trained as another model can't be scored as this one.
            checkpoints.replace_notes(step, _unscored(notes) | {OWES_EVALUATION: not other_model})
    if other_model:
        log.info("The settings have changed, so the best checkpoint is chosen among those to come.")
    else:
        log.info("The data or the way to score has changed, so the checkpoints that are kept are scored again.")


def _unscored(notes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in notes.items() if name not in ("score", "metrics")}
