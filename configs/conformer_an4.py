"""Conformer-CTC on CMU AN4, from scratch, with a language model of the training text. See docs/results.md.

python -m asr.train --config=configs/conformer_an4.py --train_manifest=an4/etc/an4_train.fileids
python -m asr.evaluate --model=runs/conformer_an4 --manifest=an4/etc/an4_test.fileids
"""

from ml_collections import ConfigDict

from configs import conformer


def get_config() -> ConfigDict:
    config = conformer.get_config()
    config.recipe = "configs/conformer_an4.py"
    config.num_epoch = 60
    config.average.best = 3
    config.augment.time_masks = 2.0
    config.decoder.update(lm="transcripts", lexicon=True, window_seconds=6.0)
    return config
