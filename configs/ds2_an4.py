"""DeepSpeech2 on CMU AN4, from scratch. docs/results.md has what to expect.

    python -m asr.train --config=configs/ds2_an4.py --train_manifest=an4/etc/an4_train.fileids
    python -m asr.evaluate --model=runs/ds2_an4 --manifest=an4/etc/an4_test.fileids

AN4 has no dev set, so training holds out a tenth of the speakers.
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config()
    config.recipe = "configs/ds2_an4.py"
    config.num_epoch = 80
    config.eval_every = config.checkpoint_every = 500
    config.augment.time_masks = 2.0
    config.model.dropout = 0.2
    return config
