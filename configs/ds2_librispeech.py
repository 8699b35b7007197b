"""DeepSpeech2 on LibriSpeech's 960 hours, at the size of deepspeech.pytorch. It has not been trained here.

    python -m asr.train --config=configs/ds2_librispeech.py --dev_manifest=LibriSpeech/dev-clean \\
      --train_manifest=LibriSpeech/train-{clean-100,clean-360,other-500}

docs/results.md has the published figures, and what differs.
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config("large")
    config.recipe = "configs/ds2_librispeech.py"
    config.update(num_epoch=70, learning_rate=1.5e-4, eval_every=0, eval_epochs=1)
    config.schedule.update(name="staircase", warmup=0.0, factor=0.99)
    config.optimizer.weight_decay = 1e-5
    config.model.update(conv_strides=((2, 2), (1, 2)), cell="lstm", rnn_layers=5, residual=False, dropout=0.0)
    return config
