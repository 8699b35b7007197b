"""Four fake CPU devices, caches of the tests' own, and the real data where it is at hand."""

import contextlib
import gc
import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock

import pytest
from hypothesis import settings

from common.cli import command
from common.io.console import log

ROOT = Path(__file__).resolve().parent.parent

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests may themselves be run by a scheduler, whose job they are no part of.
for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "KUBERNETES_", "TPU_WORKER"))]:
    del os.environ[name]
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # The models are tiny, so compiling is the cost.
# Compiled steps outlive a test run; everything else that Keel caches does not.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))

gc.set_threshold(100_000, 20, 100)  # Tracing makes many small objects, and each full collection walks all of JAX.

settings.register_profile("keel", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("keel")


@pytest.fixture(scope="session", autouse=True)
def _keel_cache(tmp_path_factory):
    os.environ["KEEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public corpora: `$KEEL_TEST_DATA`, or `../shared/data`."""
    folder = Path(os.environ.get("KEEL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real data at {folder}: set KEEL_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def compiler_env():
    """Gives the environment of a process that has the "cuda" or the "tpu" compiler. Without it, the test is skipped."""

    def environment(kind):
        compiler = ROOT / ".compilers" / kind
        if not compiler.is_dir():
            excused = kind == "tpu" and os.environ.get("KEEL_NO_LIBTPU")
            (pytest.fail if os.environ.get("CI") and not excused else pytest.skip)(f"run make compiler-{kind}")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        return inherited | {"PYTHONPATH": f"{ROOT}:{compiler}"}

    return environment


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def keel():
    """Runs a command's module in this process, which spares each test the import of JAX."""

    def run(module, *argv, status=0):
        out, err = io.StringIO(), io.StringIO()
        takes_arguments = module.__name__.endswith(("transcribe", "predict", "align", "report"))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = command.run(
                module.main,
                module.FLAGS,
                module.__doc__,
                list(map(str, argv)),
                takes_arguments=takes_arguments,
            )
        assert code == status, err.getvalue()
        return Ran(code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(autouse=True)
def _quiet_again():
    """A command takes over Keel's logger, which `caplog` in a later test needs back."""
    yield
    log.handlers, log.propagate = [], True


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Each compiled kernel takes memory maps. Linux allows a process 65,530, and past that XLA hangs."""
    yield
    if Path("/proc/self/maps").read_bytes().count(b"\n") > 25_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def transformers():
    pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision", None)  # Its build may not load beside a CPU-only PyTorch.
        module = pytest.importorskip("transformers")
        for model in "Wav2Vec2ForCTC", "Dinov2Model":
            getattr(module, model)
    return module


@pytest.fixture
def timm(monkeypatch):
    # It imports torchvision, whose CUDA build fails to load beside a CPU-only PyTorch. Its models need none of it.
    for part in "", ".datasets", ".models.feature_extraction", ".ops.misc", ".transforms", ".transforms.functional":
        stand_in = MagicMock(FrozenBatchNorm2d=object, RandomResizedCrop=object, ToTensor=object, PILToTensor=object)
        monkeypatch.setitem(sys.modules, f"torchvision{part}", stand_in)
    pytest.importorskip("torch")
    return pytest.importorskip("timm")


@pytest.fixture
def toy_train(keel, tmp_path):
    """Trains the toy task in `tmp_path / name`."""
    from tests import toy

    return lambda *flags, name="run", status=0: keel(toy.train, f"--workdir={tmp_path / name}", *flags, status=status)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that neither test process is left working alone at the end."""
    slow = "test_drill.py", "test_commands.py", "test_task.py", "test_recipes.py", "test_training.py"
    items.sort(key=lambda item: item.path.name not in slow)
