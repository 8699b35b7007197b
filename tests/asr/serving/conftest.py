import contextlib

import pytest

import asr
from tests.asr.serving.running import Running, export


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("served") / "tiny", "ds2.py:streaming", window_seconds=3.0)


@pytest.fixture(scope="session")
def serving():
    """Runs a server, with what the last one of its model compiled.

    No server outlives its module, since other tests replace the clock that its event loop goes by.
    """
    last = {}

    @contextlib.contextmanager
    def serve(model, **limits):
        last[model] = Running(model, last.get(model), **limits)
        yield last[model].ready()
        last[model].stop()

    return serve


@pytest.fixture(scope="session")
def streaming_model(folder):
    return asr.load(folder)


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    return asr.load(export(tmp_path_factory.mktemp("served") / "hybrid", "semi_an4.py"), "joint", beam=2)


@pytest.fixture(scope="module")
def served(serving, streaming_model):
    """A model that streams, at the usual limits. Its windows have two padded lengths."""
    with serving(streaming_model) as running:
        yield running


@pytest.fixture(scope="module")
def hybrid(serving, hybrid_model):
    """A model that doesn't stream, and has a joint search."""
    with serving(hybrid_model, max_seconds=2.5) as running:
        yield running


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
