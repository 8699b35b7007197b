"""Fine-tunes wav2vec 2.0.

    python -m asr.train --config=configs/wav2vec2.py --train_manifest=M --workdir=runs/mine

`--init_from_pretrained_model` takes another hub name or folder, whose shapes then replace those of config.model.
"""

from ml_collections import ConfigDict

from configs import base, ds2


def get_config() -> ConfigDict:
    config = ds2.get_config()
    config.recipe = "configs/wav2vec2.py"
    config.update(init_from_pretrained_model="facebook/wav2vec2-base-960h", freeze=("extractor",))
    config.update(batch_size=8, num_epoch=10, min_step=300, learning_rate=1e-4, log_every=20, keep_checkpoints=1)
    config.optimizer.update(beta2=0.98, clip_norm=1.0)
    config.data.update(max_duration=30.0, buckets=8)
    config.features.kind = "waveform"
    config.augment.update(frequency_masks=0, time_masks=0.5, time_width=1600)  # A frame is a sample.
    base.set_model(config, "wav2vec2")
    return config


def lower_layers(count: int) -> tuple[str, ...]:
    """For `config.freeze`: everything below the transformer's layer `count`."""
    return "extractor", "projection", "positions", "norm", *(f"layers.{number}" for number in range(count))
