"""What FastConformer and streaming each add to a Conformer, in one model, so that one compilation covers both."""

from asr.models.conformer import SeparableSubsampler
from asr.models.streaming import StreamingConformer


class EveryConformer(StreamingConformer):
    subsampler_class = SeparableSubsampler
