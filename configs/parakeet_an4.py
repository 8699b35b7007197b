"""Parakeet fine-tuned on CMU AN4 with LoRA, and a language model of the training text. See docs/results.md.

python -m asr.train --config=configs/parakeet_an4.py --train_manifest=an4/etc/an4_train.fileids
python -m asr.evaluate --model=runs/parakeet_an4 --manifest=an4/etc/an4_test.fileids
"""

from ml_collections import ConfigDict

from configs import parakeet


def get_config() -> ConfigDict:
    config = parakeet.get_config()
    config.recipe = "configs/parakeet_an4.py"
    config.update(num_epoch=2, min_step=0, learning_rate=5e-4)
    config.lora.rank = 8
    config.decoder.update(lm="transcripts", lexicon=True)
    return config
