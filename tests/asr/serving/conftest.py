import pytest

import asr
from tests.asr.serving.running import Running, export


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("served") / "tiny", "ds2.py:streaming", window_seconds=3.0)


@pytest.fixture(scope="session")
def served(folder):
    """A model that streams, at the usual limits. Its windows have two padded lengths."""
    running = Running(asr.load(folder)).ready()
    yield running
    running.stop()


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A model that doesn't stream, and has a joint search."""
    model = asr.load(export(tmp_path_factory.mktemp("served") / "hybrid", "semi_an4.py"), "joint", beam=2)
    running = Running(model, max_seconds=2.5).ready()
    yield running
    running.stop()


@pytest.fixture
def start(served):
    """Starts another server of the first model, with other limits."""
    started = []

    def start(**options):
        started.append(Running(served.model, served, **options))
        return started[-1] if "before" in options else started[-1].ready()

    yield start
    for running in started:
        running.stop()
