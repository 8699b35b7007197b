"""From flags to a config, and from a refusal to a message and an exit status.

The names below are public, for the commands of a task of one's own. None of them imports JAX until it is called.
"""

from common.cli.command import new_flags, run
from common.cli.config_flags import Old, Short, define_model_flags, define_training_flags
from common.cli.launch import load, train
from common.io.outcome import Outcome

__all__ = [
    "Old",
    "Outcome",
    "Short",
    "define_model_flags",
    "define_training_flags",
    "load",
    "new_flags",
    "run",
    "train",
]
