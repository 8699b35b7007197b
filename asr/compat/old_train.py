"""The two halves of the released `asr.train`, for launchers that pass them to `launch.train`."""

from typing import Any

from ml_collections import ConfigDict

from asr import train


def configure() -> ConfigDict:
    return train.read_flags()[0]


def make_task(config: ConfigDict, index: Any) -> Any:
    from asr.task import SpeechTask

    return SpeechTask(config, index)
