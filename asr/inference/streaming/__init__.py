"""Streaming recognition: samples -> chunks of features -> emissions, on the device -> utterances."""

from asr.inference.streaming.stream import Stream, advance, warm_up

__all__ = ["Stream", "advance", "warm_up"]
