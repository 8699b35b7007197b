"""What every recipe starts from. configs/fields/ declares the fields, and docs/fields.md lists them."""

from collections.abc import Callable

from ml_collections import ConfigDict

from common.config.declarations import ENGINE, declared, defaults
from common.config.sources import definition, is_keels
from common.io.errors import Refusal, suggest


def get_config() -> ConfigDict:
    """The engine's fields, for a task of one's own. It is not locked, so that the task can add to them."""
    return defaults(declared(ENGINE))


def for_task(task: str, model: str = "") -> ConfigDict:
    """With the fields of one of Keel's tasks too, and those of its `model`."""
    config = defaults(declared(task, model))
    config.task = task
    return config


def set_model(config: ConfigDict, name: str) -> None:
    """Replaces `config.model` with the defaults of another of the task's models."""
    with config.unlocked():
        config.model = defaults(declared(config.task, name)).model
        config.model.name = name


def with_variant(config: ConfigDict, variant: str, **variants: Callable[[ConfigDict], None]) -> ConfigDict:
    """Applies the one of `variants` that `--config=FILE:variant` named, if any.

    The result is locked, so that a recipe derived from it can't misspell a field. To add one, use
    `with config.unlocked():`.
    """
    config.lock()
    if variant:
        if variant not in variants:
            raise Refusal(f"the recipe has no variant {variant!r}. {suggest(variant, variants)}")
        variants[variant](config)
        if is_keels(definition(variants[variant])[0]):  # A user's variant is an edit of the recipe.
            config.recipe = f"{config.recipe}:{variant}"
    return config
