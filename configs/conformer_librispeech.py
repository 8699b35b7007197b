"""Conformer-CTC on LibriSpeech's 960 hours, at the sizes of NeMo's. It has not been trained here.

    python -m asr.train --config=configs/conformer_librispeech.py --dev_manifest=LibriSpeech/dev-other \\
      --train_manifest=LibriSpeech/train-{clean-100,clean-360,other-500}

It is the large model. The variants are `medium`, `small`, `cr` for CR-CTC, and `streaming`. docs/results.md has the
published figures, and what differs.
"""

from ml_collections import ConfigDict

from configs import base, conformer, ds2


def get_config(variant: str = "") -> ConfigDict:
    config = conformer.get_config()
    config.recipe = "configs/conformer_librispeech.py"
    config.update(num_epoch=100, learning_rate=1e-3, eval_every=0, eval_epochs=1, checkpoint_every=1000)
    config.batch_size = 256
    config.optimizer.weight_decay = 1e-3
    config.average.update(ema=0.9995, best=5)
    config.data.max_duration = 20.0
    config.tokens.update(kind="sentencepiece", size=128)
    config.features.mels = 80
    config.augment.update(frequency_width=0.34, time_masks=0.8, time_width=60)
    config.model.update(kernel_size=31, attention="relative")
    _resize(config, 18, 512, 8)
    return base.with_variant(
        config,
        variant,
        medium=lambda c: _resize(c, 18, 256, 4),
        small=lambda c: _resize(c, 16, 176, 4),
        cr=_consistent,
        streaming=_streaming,
    )


def _resize(config: ConfigDict, layers: int, width: int, heads: int) -> None:
    config.model.update(layers=layers, width=width, conv_channels=width, hidden=4 * width, heads=heads)


def _streaming(config: ConfigDict) -> None:
    ds2.make_streaming(config)
    config.model.update(left_context=128, full_context=0.4)


def _consistent(config: ConfigDict) -> None:
    """Each clip is run twice, so half the batch and half the epochs cost the same."""
    config.update(batch_size=128, num_epoch=50)
    config.loss.update(inter_ctc=0.0, consistency=0.2)
    config.augment.time_masks = 2.0
