"""Reads the tensors that `torch.save` wrote, without PyTorch and without running anything in the file.

The file is a pickle that describes each tensor as a view of a storage, and those storages' bytes. Here the
pickle can build only dictionaries and plain records. Arrays are made from the records once it has ended.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from common.io.errors import Refusal

_DTYPES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype(np.float64),
    "FloatStorage": np.dtype(np.float32),
    "HalfStorage": np.dtype(np.float16),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype(np.int64),
    "IntStorage": np.dtype(np.int32),
    "ShortStorage": np.dtype(np.int16),
    "CharStorage": np.dtype(np.int8),
    "ByteStorage": np.dtype(np.uint8),
    "BoolStorage": np.dtype(np.bool_),
}
_ZIP_START = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of the format before PyTorch 1.6.


class _Tensor(NamedTuple):
    storage: str  # Its key. Tensors may share one.
    offset: int  # In elements, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _ForeignName(Exception):
    """The pickle names a class or a function that a file of tensors has no use for."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes: dict[str, np.dtype] = {}  # By storage key.

    def find_class(self, module: str, name: str) -> Any:
        """The functions are made anew each time, because a pickle can set attributes on whatever it is given."""
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _DTYPES:
                return name
        raise _ForeignName(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> str:
        _, kind, key, _device, _size, *view = reference
        if any(view):
            raise ValueError("it has views of storages, from before PyTorch 0.4")
        self.dtypes[key] = _DTYPES[kind]
        return key


def _tensor(storage: str, offset: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    """`rest` is whether it has a gradient, its hooks, and perhaps flags that change its values."""
    if any(rest[2:]):
        raise ValueError("it has a lazily negated tensor")
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """The arrays of `torch.save(model.state_dict(), path)`, in either of its formats. They are read-only."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(len(_ZIP_START)) == _ZIP_START
            file.seek(0)
            saved, storages = _read_zip(file) if is_zip else _read_legacy(file)
        if not isinstance(saved, dict) or not all(_is_named_tensor(*item) for item in saved.items()):
            raise ValueError("it holds something other than tensors by name")
        return {name: _view(tensor, storages[tensor.storage]) for name, tensor in saved.items()}
    except _ForeignName as error:
        raise Refusal(
            f"{path} names {error}, and Keel runs no code from a model's file. "
            "If you trust it, load it in PyTorch and save only its state_dict()."
        ) from error
    except Exception as error:  # A damaged pickle can raise any kind.
        raise Refusal(
            f"can't read {path} as PyTorch weights: {str(error).rstrip('.') or type(error).__name__}. "
            "Copy it again, or name a file that torch.save(model.state_dict()) wrote."
        ) from error


def _is_named_tensor(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, _Tensor)


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
            raise ValueError("it is from a big-endian machine")
        with archive.open(f"{folder}/data.pkl") as description:
            unpickler = _Unpickler(description)
            saved = unpickler.load()
        storages = {}
        for key, dtype in unpickler.dtypes.items():
            storages[key] = np.frombuffer(archive.read(f"{folder}/data/{key}"), dtype)
    return saved, storages


def _read_legacy(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    """Five pickles, and then each storage after its length. The numbers are little-endian from any machine."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is some other pickle")
    _Unpickler(file).load()  # The format's version.
    _Unpickler(file).load()  # Facts about the machine.
    unpickler = _Unpickler(file)
    saved = unpickler.load()
    storages = {}
    for key in _Unpickler(file).load():
        dtype = unpickler.dtypes[key]
        size = int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(file.read(size * dtype.itemsize), dtype, size)
    return saved, storages


def _view(tensor: _Tensor, storage: np.ndarray) -> np.ndarray:
    if 0 in tensor.shape:
        return np.empty(tensor.shape, storage.dtype)
    last = tensor.offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if min((tensor.offset, *tensor.shape, *tensor.strides)) < 0 or last >= len(storage):
        raise ValueError("a tensor lies outside its storage")
    strides = [stride * storage.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, storage.dtype, storage.view(np.uint8), tensor.offset * storage.itemsize, strides)
