"""Makes a run's config follow the model that it starts from, even once that model has gone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from common import cluster
from common.cli.config_flags import Given
from common.config.trust import UntrustedCode
from common.config.values import fields, from_json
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
                return [own.name, own.config.to_dict(), own.assets]
        model = describe(source) if source else None
        return model and [model.name, model.config.to_dict(), model.assets]

    found = cluster.from_leader(find)
    return found and StoredModel(found[0], from_json(found[1]), found[2], {})


def follow(config: ConfigDict, source: str, values: Mapping[str, Any], given: Mapping[str, Given]) -> None:
    """Sets the fields in `values`, bar those that flags have `given`, and says which changed."""
    ours = dict(fields(config))
    if unknown := sorted(values.keys() - ours.keys()):
        raise Refusal(f"{source} has config.{unknown[0]}, which this recipe lacks. Use the recipe that trained it.")
    if changes := {name: value for name, value in values.items() if name not in given and ours[name] != value}:
        try:
            config.update_from_flattened_dict(changes)
        except TypeError as error:
            raise Refusal(f"the config of {source} doesn't fit this recipe: {error}. Use its own recipe.") from error
        log.info(f"Following {source}: {', '.join(f'{name}={value}' for name, value in changes.items())}")
