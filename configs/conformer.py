"""A small Conformer-CTC, for minutes to some hours of speech. configs/ds2.py documents the other speech fields.

python -m asr.train --config=configs/conformer.py --train_manifest=M --workdir=runs/mine
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config()
    config.update(num_epoch=60, learning_rate=2e-3)
    config.optimizer.update(beta2=0.98, weight_decay=0.05)
    config.average.update(ema=0.998)
    config.loss.inter_ctc = 0.3
    with config.unlocked():
        config.model = dict(
            name="conformer",
            subsampling=4,  # 2, 4 or 8.
            conv_channels=32,  # Of the convolutions that subsample.
            layers=6,
            width=96,
            heads=4,
            hidden=384,  # Of the feed-forward layers.
            kernel_size=15,  # Of the convolution in each block, in frames.
            attention="rotary",  # Or relative.
            dropout=0.1,
        )
    return config
