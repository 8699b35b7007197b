import numpy as np
import pytest

import common
from common import ArrayBatches, Refusal
from configs import base
from examples.own_task import MeanError, Sine, wave


def build(config, assets, rngs):
    return Sine(config, None).build_model(rngs)


def test_a_loaded_model_scores_and_predicts_as_its_run_did(tmp_path, caplog):
    config = base.get_config()
    config.update(workdir=str(tmp_path), total_step=2, micro_batches=2, devices=(0,))
    with caplog.at_level("INFO", "keel"):
        run = common.fit(config, Sine)
    assert "The global batch is still 16." in caplog.text and "BatchNorm" not in caplog.text

    trained = common.load(tmp_path, "own", build)
    dev = wave(64, seed=1)
    assert trained.name == f"{tmp_path}:2"
    assert trained.evaluate(MeanError(), ArrayBatches(dev, 30)) == pytest.approx(run.metrics, rel=1e-5)
    outputs = {item.number: output["y"] for item, output in trained.predict(MeanError().infer, ArrayBatches(dev, 30))}
    np.testing.assert_allclose([outputs[number] for number in range(64)], trained.model(dev["x"])[:, 0], atol=1e-5)

    with pytest.raises(Refusal, match="is a model for own, not other"):
        common.load(tmp_path, "other", build)
    with pytest.raises(Refusal, match=r"can't be built from .* KeyError: 'words'"):
        common.load(tmp_path, "own", lambda config, assets, rngs: assets["words"])
