"""A small Conformer-CTC, for minutes to some hours of speech.

python -m asr.train --config=configs/conformer.py --train_manifest=M --workdir=runs/mine

`:streaming` trains one that also recognises live audio.
"""

from ml_collections import ConfigDict

from configs import base, ds2


def get_config(variant: str = "") -> ConfigDict:
    config = ds2.get_config()
    config.recipe = "configs/conformer.py"
    config.update(num_epoch=60, learning_rate=2e-3)
    config.optimizer.update(beta2=0.98, weight_decay=0.05)
    config.average.update(ema=0.998)
    config.loss.inter_ctc = 0.3
    base.set_model(config, "conformer")
    return base.with_variant(config, variant, streaming=ds2.make_streaming)
