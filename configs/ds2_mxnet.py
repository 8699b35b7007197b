"""The `deepspeech.cfg` of MXNet's speech_recognition example. See docs/migrating.md.

    python -m asr.train --config=configs/ds2_mxnet.py --train_manifest=train.json --dev_manifest=val.json

It has not been trained at full size here.
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config("large")
    config.recipe = "configs/ds2_mxnet.py"
    config.update(batch_size=12, num_epoch=70, min_step=0, learning_rate=3e-4, loss_per="utterance")
    config.update(log_every=100, eval_every=0, eval_epochs=1, checkpoint_every=3000, checkpoint_epochs=1)
    config.schedule.update(name="staircase", warmup=0.0, factor=1 / 1.1)
    config.optimizer.update(name="sgd", weight_decay=0.0, clip_norm=0.0, clip_value=100.0)
    config.data.update(max_duration=16.0, bucket_frames=tuple(range(200, 1601, 100)))
    config.tokens.kind = "bigraphemes"
    config.augment.update(speeds=(1.0,), frequency_masks=0, time_masks=0.0)
    config.model.update(conv_strides=((2, 2), (1, 2)), rnn_layers=5, rnn_width=1760, dense_width=1760)
    config.model.update(residual=False, dropout=0.0)
    return config
