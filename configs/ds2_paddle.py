"""PaddlePaddle's DeepSpeech2 (PaddleSpeech v1.1) with its defaults. See docs/migrating.md.

    python -m asr.train --config=configs/ds2_paddle.py --train_manifest=M --use_gru=True --batch_size=8 ...

As in Paddle, --batch_size is for each device. It has not been trained at full size here.
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config("large")
    config.recipe = "configs/ds2_paddle.py"
    config.update(batch_size=256, batch_per_device=True, num_epoch=200, min_step=0, loss_per="paddle")
    config.update(log_every=100, eval_every=0, eval_epochs=1, checkpoint_every=0, checkpoint_epochs=10)
    config.learning_rate = 5e-4
    config.schedule.update(name="staircase", warmup=0.0, factor=0.83, period=10_000)
    config.optimizer.update(weight_decay=0.0, clip_norm=400.0)
    config.data.update(max_duration=27.0, shuffle="batch_shuffle_clipped")
    config.tokens.blank_last = True
    config.features.update(convention="paddle", mels=26)
    config.augment.update(speeds=(1.0,), frequency_masks=0, time_masks=0.0)
    config.model.update(conv_cap=24.0, cell="paddle_rnn", rnn_width=2048, share_inputs=True)
    config.model.update(residual=False, dropout=0.0)
    return config
