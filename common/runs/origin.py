"""Makes a run's config follow the model that it starts from, even once that model has gone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from common import cluster
from common.config.editing import Given
from common.config.pieces import Piece
from common.config.trust import UntrustedCode
from common.config.values import fields, from_json, to_json
from common.io.console import log
from common.io.errors import Refusal
from common.runs import stored
from common.runs.stored import StoredModel


def find_origin(
    config: ConfigDict, describe: Callable[[str], StoredModel], workdirs: Sequence[str] = ()
) -> StoredModel | None:
    """What a run starts from, less its arrays: its own workdir if it resumes, and else the pretrained model.

    `workdirs` are the places where it may be, if that isn't settled yet.
    """
    source = config.init_from_pretrained_model

    def find() -> Any:
        for workdir in workdirs or [config.workdir]:
            try:
                own = stored.describe_run(workdir, config.task) if stored.has_checkpoint(workdir) else None
            except UntrustedCode:
                raise
            except Refusal:  # The workdir will say what is wrong with it.
                continue
            if own and source in ("", own.config.init_from_pretrained_model):
                return [own.name, to_json(own.config), own.assets]
        model = describe(source) if source else None
        return model and [model.name, to_json(model.config), model.assets]

    found = cluster.from_leader(find)
    return found and StoredModel(found[0], from_json(found[1]), found[2], {})


def follow(config: ConfigDict, source: str, values: Mapping[str, Any], given: Mapping[str, Given]) -> None:
    """Sets the fields in `values`, except those that the user has `given`, and says which changed."""
    ours = dict(fields(config))
    pieces = tuple(f"{name}." for name, value in values.items() if isinstance(value, Piece))
    values = {
        name: value for name, value in values.items() if not name.startswith(pieces)
    }  # They bring their arguments.
    unknown = sorted(values.keys() - ours.keys())
    if unknown:
        raise Refusal(f"{source} has config.{unknown[0]}, which this recipe lacks. Use the recipe that trained it.")
    changes = {
        name: value for name, value in values.items() if name not in given and to_json(ours[name]) != to_json(value)
    }
    if changes:
        try:
            config.update_from_flattened_dict(changes)
        except TypeError as error:
            raise Refusal(f"the config of {source} doesn't fit this recipe: {error}. Use its own recipe.") from error
        log.info(f"Following {source}: {', '.join(f'{name}={value}' for name, value in changes.items())}")
