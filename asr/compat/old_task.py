"""The released helpers of `asr.task`, which each built a front end and a model of their own."""

from ml_collections import ConfigDict

from asr.audio.features import build_frontend
from asr.data.datasets import SpeechData
from asr.task import outline_model, read_corpora
from asr.text.vocabulary import Vocabulary


def model_subsampling(config: ConfigDict) -> int:
    return outline_model(config.model, build_frontend(**config.features)).subsampling


def check_data(config: ConfigDict, inherited: Vocabulary | None = None, *, hold_out: bool = True) -> SpeechData:
    frontend = build_frontend(**config.features)
    return read_corpora(config, frontend, outline_model(config.model, frontend), inherited, hold_out=hold_out)
