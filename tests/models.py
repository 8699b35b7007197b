"""Tiny exports with random weights, for tests of what is around a model."""

from asr.inference import recognizer
from asr.text.vocabulary import Vocabulary
from segmentation.inference import segmenter
from tests.test_onnx import LABELS, VIT, random_model


def speech_export(folder):
    fields = dict(conv_channels=2, rnn_width=4, rnn_layers=1)
    return random_model(folder, "ds2", fields, Vocabulary.from_texts(["ab c"]).assets(), recognizer.restore)


def scenes_export(folder):
    fields = dict(name="mlp", backbone="dinov2", vit=VIT | dict(layers=1), width=8)
    return random_model(folder, "deeplab", fields, {"labels": LABELS.to_json()}, segmenter.restore)
