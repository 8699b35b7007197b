"""examples/sweep.py, with a smaller grid and model."""

import numpy as np
import pytest

from asr import demo
from configs import ds2
from examples.sweep import sweep
from tests.toy import metrics_lines


def test_the_sweep_ends_in_one_report(tmp_path):
    manifest = tmp_path / "clips.jsonl"
    manifest.write_text("\n".join(demo.TRAIN.read_text().splitlines()[:2]))
    config = ds2.get_config()
    config.update(total_step=2, batch_size=2, devices=(0,))
    config.model.update(conv_channels=2, rnn_layers=1, rnn_width=8)
    config.data.update(train_manifest=(str(manifest),), dev_manifest=(str(manifest),), root=str(demo.FOLDER), buckets=1)
    comparison = sweep(config, tmp_path, learning_rates=[0.01], seeds=[0, 1])

    assert [group.label for group in comparison.groups] == ["augment.frequency_masks=0", "augment.frequency_masks=2"]
    for group, masks in zip(comparison.groups, (0, 2), strict=True):
        lines = [metrics_lines(tmp_path / f"lr0.01-masks{masks}-seed{seed}", "eval")[-1] for seed in (0, 1)]
        for name in "cer", "loss":
            values = [line[name] for line in lines]
            assert group.metrics[name] == pytest.approx((np.mean(values), np.std(values, ddof=1), 2))
    assert "Mean over seeds" in (tmp_path / "comparison.html").read_text()
