"""The reader of PyTorch's files, against what `torch.save` writes."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from common.io.errors import Refusal
from common.io.hub.torch_files import read_state_dict
from tests.conftest import ROOT

torch = pytest.importorskip("torch")


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request, tmp_path):
    def save(contents, **options):
        path = tmp_path / "pytorch_model.bin"
        torch.save(contents, path, _use_new_zipfile_serialization=request.param, **options)
        return path

    return save


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_kind_of_tensor_is_read_as_pytorch_has_it(save, protocol):
    torch.manual_seed(0)
    base = 20 * torch.randn(4, 3, 5, 6)
    tensors = torch.nn.BatchNorm2d(3).state_dict()
    for name in "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool":
        tensors[name] = base.to(getattr(torch, name))
    tensors["tied"] = base
    tensors["transposed"] = base.permute(3, 1, 0, 2)
    tensors["sliced"] = base[1:, 2, ::2]
    tensors["sliced_bfloat16"] = tensors["bfloat16"][3, :, 1::3]
    tensors["broadcast"] = base[2, 1, 3].expand(7, 6)
    tensors["channels_last"] = base.contiguous(memory_format=torch.channels_last)
    tensors["scalar"] = base[3, 2, 4, 5]
    tensors["empty"] = torch.zeros(0, 3)
    tensors["parameter"] = torch.nn.Parameter(base + 1)
    arrays = read_state_dict(save(tensors, pickle_protocol=protocol))
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        assert f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(arrays[name].astype(float), tensor.detach().double().numpy(), strict=True)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_file_that_names_any_other_global_is_refused_unrun(save, tmp_path):
    mark = tmp_path / "ran"
    for other in Call(open, str(mark), "w"), Call(eval, "1"), Call(torch.load, "x"), np.ones(1), torch.nn.ReLU():
        with pytest.raises(Refusal, match=r"pytorch_model\.bin names \w+\..*runs no code"):
            read_state_dict(save({"weight": torch.ones(1), "other": other}))
    (tmp_path / "bare.bin").write_bytes(pickle.dumps(Call(open, str(mark), "w")))
    with pytest.raises(Refusal, match="runs no code"):
        read_state_dict(tmp_path / "bare.bin")
    assert not mark.exists()


@pytest.mark.parametrize(("offset", "shape", "strides"), [(3, (2,), (1,)), (0, (2, 2), (9, 1)), (0, (2,), (-1,))])
def test_a_tensor_cannot_reach_outside_its_storage(save, offset, shape, strides):
    rebuild, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    with pytest.raises(Refusal, match="outside its storage"):
        read_state_dict(save({"weight": Call(rebuild, storage, offset, shape, strides, False, {})}))


def test_a_file_that_is_cut_or_holds_more_than_tensors_is_refused(save):
    with pytest.raises(Refusal, match="something other than tensors by name"):
        read_state_dict(save({"epoch": 3, "state_dict": {"weight": torch.ones(1)}}))
    path = save({"weight": torch.ones(1000)})
    whole = path.read_bytes()
    for length in 0, 3, 200, len(whole) // 2, len(whole) - 4:
        path.write_bytes(whole[:length])
        with pytest.raises(Refusal, match=r"can't read .*pytorch_model\.bin as PyTorch weights"):
            read_state_dict(path)


def test_big_endian_numbers_are_not_misread(tmp_path):
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(1)}, buffer)
    with zipfile.ZipFile(buffer) as little, zipfile.ZipFile(tmp_path / "big.bin", "w") as big:
        for name in little.namelist():
            big.writestr(name, b"big" if name.endswith("byteorder") else little.read(name))
    with pytest.raises(Refusal, match="big-endian"):
        read_state_dict(tmp_path / "big.bin")


def test_reading_needs_no_pytorch(tmp_path):
    torch.save({"weight": torch.full((2,), 1.5, dtype=torch.bfloat16)}, tmp_path / "pytorch_model.bin")
    program = "import sys; sys.modules['torch'] = None; from common.io import hub; print(hub.read_weights(sys.argv[1]))"
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "[1.5, 1.5]" in ran.stdout, ran.stderr
