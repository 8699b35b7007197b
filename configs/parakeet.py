"""Fine-tunes Parakeet, a FastConformer with a CTC layer.

    python -m asr.train --config=configs/parakeet.py --train_manifest=M --workdir=runs/mine

`--config.lora.rank=8` trains only adapters and the output layer, in a fraction of the memory.
`--init_from_pretrained_model` takes another hub name or folder, whose shapes then replace those of config.model.
"""

from ml_collections import ConfigDict

from configs import base, ds2


def get_config() -> ConfigDict:
    config = ds2.get_config()
    config.recipe = "configs/parakeet.py"
    config.update(init_from_pretrained_model="nvidia/parakeet-ctc-0.6b", freeze=("subsampler",))
    config.update(freeze_statistics=("first", "second"))  # A fine-tune's batches are too small to measure them.
    config.update(batch_size=8, num_epoch=5, min_step=200, learning_rate=1e-4, log_every=20, keep_checkpoints=1)
    config.optimizer.update(beta2=0.98, clip_norm=1.0)
    config.data.update(max_duration=30.0, buckets=8)
    config.features.update(convention="nemo", mels=80)
    config.tokens.update(kind="sentencepiece", size=1024)
    base.set_model(config, "fastconformer")
    config.model.update(subsampling=8, conv_channels=256, kernel_size=9, attention="relative")
    config.model.update(layers=24, width=1024, heads=8, hidden=4096)
    return config
