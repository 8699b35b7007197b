"""The teacher that `Task.teach` is given is the moving average of the weights, so pseudo-labels need one."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from common.config.editing import Given
from common.io.console import log
from common.io.errors import Refusal

_USUAL_DECAY = 0.99


def provide_teacher(config: ConfigDict, given: Mapping[str, Given]) -> None:
    """Turns the moving average on, unless the recipe or the user has set it."""
    if not config.average.ema and "average.ema" not in given:
        log.info(f"Note: the teacher of pseudo-labels is a moving average, so config.average.ema is {_USUAL_DECAY}.")
        config.average.ema = _USUAL_DECAY


def require_teacher(config: ConfigDict, weight: str) -> None:
    """`weight` is the field that turns the task's pseudo-labels off."""
    if not config.average.ema:
        raise Refusal(
            "the teacher of pseudo-labels is a moving average of the weights. "
            f"Add --config.average.ema={_USUAL_DECAY}, or --config.{weight}=0."
        )
