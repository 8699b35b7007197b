"""wav2vec 2.0 fine-tuned on CMU AN4, with a language model of the training text. See docs/results.md.

python -m asr.train --config=configs/wav2vec2_an4.py --train_manifest=an4/etc/an4_train.fileids
python -m asr.evaluate --model=runs/wav2vec2_an4 --manifest=an4/etc/an4_test.fileids
"""

from ml_collections import ConfigDict

from configs import wav2vec2


def get_config() -> ConfigDict:
    config = wav2vec2.get_config()
    config.recipe = "configs/wav2vec2_an4.py"
    config.update(batch_size=4, num_epoch=2, min_step=0, learning_rate=2e-4, freeze=wav2vec2.lower_layers(8))
    config.data.buckets = 4
    config.decoder.update(lm="transcripts", lexicon=True)
    return config
