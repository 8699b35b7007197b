"""Completes a speech run's config. `asr.fit` and `python -m asr.train` share it, so both reach the same one."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from asr import demo
from asr.augment.effects import inline_effects
from asr.data.unpaired import needs_teacher
from asr.models import Encoder
from asr.pretrained import sources as pretrained
from asr.pretrained.recipes import IDLE
from common.config.classes import load_piece
from common.config.editing import Given
from common.config.pieces import Piece
from common.config.values import fields
from common.io import storage
from common.io.console import log
from common.runs.origin import find_origin, follow
from common.runs.stored import StoredModel
from common.task import provide_teacher


def complete(config: ConfigDict, given: Mapping[str, Given], origin: StoredModel | None = None) -> StoredModel | None:
    """Changes `config` in place. `given` has the fields that flags or a program set, which stay as they are.

    Returns the pretrained model that the run follows. The caller passes that as `origin` if it has found it already.
    """
    if not config.data.train_manifest:
        log.info("No --train_manifest, so this is the demo: synthetic speech from text-to-speech voices.")
        config.data.train_manifest = (str(demo.TRAIN),)
        config.data.dev_manifest = config.data.dev_manifest or (str(demo.DEV),)
    if config.augment.effects:
        config.augment.effects = inline_effects(config.augment.effects)
    _drop_unread_model_fields(config, given)
    if config.init_from_pretrained_model:
        origin = origin or pretrained.origin(config)
    _keep_first_rules(config, given, origin or find_origin(config, pretrained.open_model))
    pretrained.follow_source(config, given, origin)
    if needs_teacher(config.unpaired):
        provide_teacher(config, given)
    present = dict(fields(config))
    for field, (is_idle, why) in IDLE.items():
        if field in given and field in present and is_idle(config):
            log.info(f"Note: {given[field].flag} changes nothing. {why}")
    return origin


def _keep_first_rules(config: ConfigDict, given: Mapping[str, Given], run: StoredModel | None) -> None:
    """A run of the first release resumes with the same command and examples, though its recipe has today's rules."""
    theirs = dict(fields(run.config)) if run else {}
    if run and theirs.get("text.version") == 1:
        names = ["text.version", "text.markers"]
        if run.name == str(storage.open_path(config.workdir)):  # And not a model that is fine-tuned.
            names.append("data.ffmpeg")
        follow(config, run.name, {name: theirs[name] for name in names}, given)


def _drop_unread_model_fields(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """So that config.json doesn't describe the recipe's model beside the user's own."""
    if not isinstance(config.model.name, Piece):
        return
    piece = load_piece(config.model.name, "model.name", Encoder)
    for field in list(config.model):
        if field == "name" or (piece.takes(field) and field not in piece.arguments):
            continue
        if f"model.{field}" in given:
            why = f"Set config.model.name.{field}." if field in piece.arguments else f"{piece.short_name} lacks it."
            log.warning(f"{given[f'model.{field}'].flag} changes nothing. {why}")
        with config.unlocked():
            del config.model[field]
