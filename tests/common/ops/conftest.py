import jax
import pytest


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Once it is called, what is traced gets the GPU's forms."""

    def choose(*arguments, default, cuda=None, **_):
        return (cuda or default)(*arguments)

    yield lambda: monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    jax.clear_caches()  # Or a later test could be given a trace with the GPU's forms.
