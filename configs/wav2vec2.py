"""Fine-tunes wav2vec 2.0. configs/ds2.py documents the other speech fields.

    python -m asr.train --config=configs/wav2vec2.py --train_manifest=M --workdir=runs/mine

`--init_from_pretrained_model` takes another hub name or folder, whose shapes then replace those below.
"""

from ml_collections import ConfigDict

from configs import ds2


def get_config() -> ConfigDict:
    config = ds2.get_config()
    config.update(init_from_pretrained_model="facebook/wav2vec2-base-960h", freeze=("extractor",))
    config.update(batch_size=8, num_epoch=10, min_step=300, learning_rate=1e-4, log_every=20, keep_checkpoints=1)
    config.optimizer.update(beta2=0.98, clip_norm=1.0)
    config.data.update(max_duration=30.0, buckets=8)
    config.features.kind = "waveform"
    config.augment.update(frequency_masks=0, time_masks=0.5, time_width=1600)  # A frame is a sample.
    with config.unlocked():
        config.model = dict(
            name="wav2vec2",
            convolutions=((512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2),  # (channels, size, stride).
            conv_bias=False,
            conv_norm="group",  # On the first convolution, over the clip. Or layer: on each, frame by frame.
            position_size=128,  # Of the convolution that gives positions.
            position_groups=16,
            layers=12,
            width=768,
            heads=12,
            hidden=3072,  # Of the feed-forward layers.
            norm_first=False,  # Whether a layer's norms come before its branches, as in the large models.
            epsilon=1e-5,
            dropout=0.1,
        )
    return config


def lower_layers(count: int) -> tuple[str, ...]:
    """For `config.freeze`: everything below the transformer's layer `count`."""
    return "extractor", "projection", "positions", "norm", *(f"layers.{number}" for number in range(count))
