"""What a change of settings in the middle of a run means, by the config fields that differ."""

from typing import Any

from ml_collections import ConfigDict

from common.config.values import differences

# What may differ without making another experiment. The length and the examples are checked apart.
FREE_FIELDS = (
    *("workdir", "platform", "devices", "deterministic", "memory_limit", "loader.", "max_minutes"),
    *("max_skipped_steps", "log_every", "eval_", "checkpoint_", "keep_checkpoints"),
    *("data.root", "data.max_unusable", "data.outage_seconds"),
    *("total_step", "num_epoch", "min_step", "profile", "kpis", "average.best", "decoder.", "inference."),
    "wandb.",
)
# These change only the steps to come, so the scores so far still hold.
_STEP_FIELDS = (
    *("learning_rate", "schedule.", "optimizer.", "slow.", "freeze", "average.", "seed", "precision"),
    *("batch_", "micro_batches", "remat", "augment.", "unpaired.", "init_from_pretrained_model"),
)
# Free fields that evaluation heeds.
_SCORING_FIELDS = "decoder.joint.", "inference.window", "inference.overlap"


def training_changes(old: dict[str, Any], new: ConfigDict) -> dict[str, str]:
    """The differences that make another experiment, each as a line by the field's name."""
    changed = differences(old, new)
    return {name: line for name, line in changed.items() if not name.startswith(FREE_FIELDS)}


def model_changes(old: dict[str, Any], new: ConfigDict) -> list[str]:
    """The differences that may change what a checkpoint's weights mean, such as those of the features."""
    changed = training_changes(old, new)
    return [line for name, line in changed.items() if not name.startswith(("data.", *_STEP_FIELDS))]


def changes_scoring(old: dict[str, Any], new: ConfigDict) -> bool:
    """Whether the same model may get another dev score."""
    other_data = any(name.startswith("data.") for name in training_changes(old, new))
    other_search = any(name.startswith(_SCORING_FIELDS) for name in differences(old, new))
    return other_data or other_search


def as_trained(trained: dict[str, Any], latest: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The config that a checkpoint was `trained` with, but with the `latest` values of the free fields."""
    merged = dict(trained)
    for name, value in latest.items():
        if isinstance(value, dict) and isinstance(trained.get(name), dict):
            merged[name] = as_trained(trained[name], value, f"{prefix}{name}.")
        elif f"{prefix}{name}".startswith(FREE_FIELDS):
            merged[name] = value
    return merged
