"""Four fake CPU devices, caches of the tests' own, and the real data where it is at hand."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parent.parent

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Compiled steps outlive a test run; everything else that Keel caches does not.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))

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
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"no real data at {folder}: set KEEL_TEST_DATA"
        )
    return folder
