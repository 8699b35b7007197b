"""Conformer-CTC on CMU AN4, from scratch, with a language model of the training text. See docs/results.md.

python -m asr.train --config=configs/conformer_an4.py --train_manifest=an4/etc/an4_train.fileids
python -m asr.evaluate --model=runs/conformer_an4 --manifest=an4/etc/an4_test.fileids

`:streaming` trains one that also recognises live audio. See docs/streaming.md.
"""

from ml_collections import ConfigDict

from configs import base, conformer, ds2


def get_config(variant: str = "") -> ConfigDict:
    config = conformer.get_config()
    config.recipe = "configs/conformer_an4.py"
    config.num_epoch = 60
    config.average.best = 3
    config.augment.time_masks = 2.0
    config.decoder.update(lm="transcripts", lexicon=True, window_seconds=6.0)
    return base.with_variant(config, variant, streaming=_streaming)


def _streaming(config: ConfigDict) -> None:
    ds2.make_streaming(config)
    config.num_epoch = 66
    config.model.left_context = 32  # Most clips are longer, so training fills the context as a long stream does.
