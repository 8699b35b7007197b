"""Reads the model folder of Paddle's DeepSpeech2: `params.pdparams`, `vocab.txt` and `mean_std.npz`.

The first holds float32 tensors with no names, in the order of their names. Their shapes give the architecture.
"""

import dataclasses
import itertools
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asr.data.statistics import read_statistics
from asr.pretrained.recipes import paddle_convolutions
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.config.declarations import PACKAGED
from common.config.recipes import load_recipe
from common.io.console import log
from common.io.errors import Refusal
from common.layers.network import Arrays
from common.runs.stored import StoredModel

PARAMS = "params.pdparams"
_VOCABULARY = "vocab.txt"
_STATISTICS = "mean_std.npz"

_BINS = 161
_CHANNELS = 32
_HEADER = struct.Struct("<16si")  # Zeros, and the length of a descriptor.
_SIZE = rb"\x10([\x80-\xff]{0,4}[\x00-\x7f])"  # A dimension in the descriptor, as a varint.
_NORM = {"weight": "scale", "bias": "bias", "moving_mean": "mean", "moving_variance": "variance"}
_DIRECTIONS = "forward_", "reverse_"


def is_paddle(spec: str) -> bool:
    path = Path(spec).expanduser()
    return path.suffix == ".pdparams" or (path / PARAMS).exists()


def open_paddle(spec: str, vocab_path: str = "", mean_std_path: str = "", *, weights: bool = True) -> StoredModel:
    """The two paths stand in for files that the folder lacks, as Paddle's checkpoints do."""
    path = Path(spec).expanduser()
    path = path if path.suffix == ".pdparams" else path / PARAMS
    named, model = _recognise(list(_tensors(path)), path)
    vocab_file = _beside(path, _VOCABULARY, vocab_path)
    vocabulary = Vocabulary.from_file(vocab_file, blank_last=True)
    outputs = len(named[f"layer_{len(model['conv_kernels']) + model['rnn_layers']}_fc_bias"])
    if (len(vocabulary), vocabulary.blank) != (outputs, outputs - 1):
        raise Refusal(
            f"{vocab_file} has {len(vocabulary) - 1} symbols, but {path} was trained on {outputs - 1}, and a blank "
            "after them. Use the model's own vocab.txt, in which the space has a line."
        )
    if weights and vocab_file.parent != path.parent:
        log.warning(
            f"{path.parent} has no {_VOCABULARY}, so its outputs are taken to be those of {vocab_file}, in that order. "
            "If it was trained with another, copy that one there."
        )
    config = load_recipe(str(PACKAGED / "ds2_paddle.py"))
    config.precision = "float32"  # So that its numbers are Paddle's on any device.
    config.model.update(model)
    config.text.update(dataclasses.asdict(Normalizer().sparing(vocabulary.symbols)))
    assets = vocabulary.assets() | {"statistics": read_statistics(_beside(path, _STATISTICS, mean_std_path), _BINS)}
    arrays = _convert(named, **model) if weights else {}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise Refusal(f"{path} holds NaN or infinite weights, so its training had diverged. Use an earlier one.")
    return StoredModel(str(path.parent), config, assets, arrays)


def _beside(params: Path, name: str, otherwise: str) -> Path:
    if params.with_name(name).exists():
        return params.with_name(name)
    if not otherwise:
        raise Refusal(f"{params.parent} has no {name}. Copy there the one that this model was trained with.")
    return Path(otherwise)


def _tensors(path: Path) -> Iterator[np.ndarray]:
    try:
        data = np.memmap(path, mode="r") if path.stat().st_size else np.zeros(0, np.uint8)
    except OSError as error:
        raise Refusal(f"can't read {path}: {error.strerror}.") from error
    at = 0

    def take(size: int) -> np.ndarray:
        nonlocal at
        at += size
        if at > len(data):
            raise Refusal(f"{path} is truncated: it has {len(data):,} bytes, and needs {at:,} or more. Copy it again.")
        return np.asarray(data[at - size : at])

    while at < len(data) or not at:
        start = at
        zeros, length = _HEADER.unpack(take(_HEADER.size).tobytes())
        descriptor = b"" if any(zeros) or not 0 < length < 64 else take(length).tobytes()
        if not re.fullmatch(rb"\x08\x05(?:%b){1,4}" % _SIZE, descriptor):
            raise Refusal(
                f"{path} has no float32 tensor at byte {start:,}: it is damaged, or is not from PaddlePaddle 1.x. "
                "Use a model of PaddleSpeech v1.1."
            )
        shape = [_varint(size) for size in re.findall(_SIZE, descriptor)]
        yield take(4 * math.prod(shape)).view("<f4").reshape(shape)


def _varint(encoded: bytes) -> int:
    return sum((byte & 127) << 7 * place for place, byte in enumerate(encoded))


def _recognise(tensors: list[np.ndarray], path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The tensors by name, and the fields of `config.model`, for the one architecture that has these shapes."""
    convs = sum(tensor.ndim == 4 for tensor in tensors)
    variants = ("gru", False), ("rnn", False), ("rnn", True)
    for (cell, shared), layers in itertools.product(variants, range(1, len(tensors) // 9 + 1)):
        names = sorted(_shapes(convs, layers, cell, shared, 0, 0))
        if not convs or len(names) != len(tensors):
            continue
        named = dict(zip(names, tensors, strict=True))
        last = named[f"layer_{convs + layers}_fc_weight"].shape
        width = last[0] // 2
        shapes = _shapes(convs, layers, cell, shared, width, last[-1])
        if all(named[name].shape == shape for name, shape in shapes.items()):
            rnn = {"cell": f"paddle_{cell}", "rnn_layers": layers, "rnn_width": width, "share_inputs": shared}
            return named, paddle_convolutions(convs) | rnn
    raise Refusal(
        f"the {len(tensors)} tensors in {path} make no DeepSpeech2 on linear features: it is truncated, "
        "or is another kind of model. Copy it again."
    )


def _shapes(convs: int, layers: int, cell: str, shared: bool, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    bins = _BINS
    gates = 3 * width if cell == "gru" else width
    for n in range(convs):
        shapes |= {f"layer_{n}_batch_norm_{part}": (_CHANNELS,) for part in _NORM}
        shapes[f"layer_{n}_conv2d_weight"] = (_CHANNELS, _CHANNELS, 21, 11) if n else (_CHANNELS, 1, 41, 11)
        bins = -(-bins // 2)
    for n, direction in itertools.product(range(convs, convs + layers), _DIRECTIONS):
        own = f"layer_{n}_{direction}"
        inputs = f"layer_{n}_" if shared else own
        shapes |= {f"{inputs}batch_norm_{part}": (gates,) for part in _NORM}
        shapes[f"{inputs}fc_weight"] = (_CHANNELS * bins if n == convs else 2 * width, gates)
        shapes[f"{own}{cell}_weight"] = (width, gates)
        shapes[f"{own}{cell}_bias"] = (1, gates) if cell == "gru" else (gates,)
    last = f"layer_{convs + layers}_fc"
    return shapes | {f"{last}_weight": (2 * width, outputs), f"{last}_bias": (outputs,)}


def _convert(named: Arrays, conv_kernels: tuple, rnn_layers: int, cell: str, share_inputs: bool, **_: Any) -> Arrays:
    """To Keel's names and layouts."""
    arrays = {}
    convs = len(conv_kernels)
    cell = cell.removeprefix("paddle_")
    for n in range(convs):
        arrays[f"convs.{n}.conv.kernel"] = named[f"layer_{n}_conv2d_weight"].transpose(3, 2, 1, 0)
        arrays |= {f"convs.{n}.norm.{ours}": named[f"layer_{n}_batch_norm_{part}"] for part, ours in _NORM.items()}
    for n in range(rnn_layers):
        own = [f"layer_{convs + n}_{direction}" for direction in _DIRECTIONS]
        inputs = [f"layer_{convs + n}_"] if share_inputs else own
        for part, ours in _NORM.items():
            arrays[f"rnns.{n}.norm.{ours}"] = np.hstack([named[f"{name}batch_norm_{part}"] for name in inputs])
        arrays[f"rnns.{n}.project.kernel"] = np.hstack([named[f"{name}fc_weight"] for name in inputs])
        arrays[f"rnns.{n}.bias"] = np.hstack([named[f"{name}{cell}_bias"].ravel() for name in own])
        kernels = [named[f"{name}{cell}_weight"] for name in own]
        arrays[f"rnns.{n}.kernel"] = np.stack([_gru_kernel(kernel) for kernel in kernels] if cell == "gru" else kernels)
    # Paddle flattens a frame channel by channel, and Keel bin by bin.
    first = arrays["rnns.0.project.kernel"]
    arrays["rnns.0.project.kernel"] = first.reshape(_CHANNELS, -1, first.shape[1]).swapaxes(0, 1).reshape(first.shape)
    last = f"layer_{convs + rnn_layers}_fc"
    arrays |= {"output.kernel": named[f"{last}_weight"], "output.bias": named[f"{last}_bias"]}
    return {name: np.array(array) for name, array in arrays.items()}


def _gru_kernel(stored: np.ndarray) -> np.ndarray:
    """Whatever its shape says, it holds the gates' matrix and then the candidate's."""
    width = len(stored)
    return np.hstack([part.reshape(width, -1) for part in np.split(stored.ravel(), [2 * width**2])])
