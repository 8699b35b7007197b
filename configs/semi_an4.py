"""A CTC/attention hybrid that also learns from unpaired audio and text (Karita et al., 2018). See docs/results.md.

    python -m asr.train --config=configs/semi_an4.py --train_manifest=an4/etc/an4_train.fileids
    python -m asr.train --config=configs/semi_an4.py --train_manifest=M --unpaired_speech=audio/ --unpaired_text=T

With no unpaired data named, a quarter of the speakers stay paired, and the rest give only audio or only text.
It adds text reconstruction and MMD to the supervised loss. `:supervised` has neither, `:text` has no MMD, and `:pseudo`
has pseudo-labels in its place.
"""

from ml_collections import ConfigDict

from configs import base, ds2


def get_config(variant: str = "") -> ConfigDict:
    config = ds2.get_config()
    config.recipe = "configs/semi_an4.py"
    config.update(batch_size=8, num_epoch=40, min_step=2400, eval_every=400, checkpoint_every=400)
    config.average.ema = 0.99
    config.data.buckets = 3
    config.augment.time_masks = 2.0
    config.model.update(conv_channels=16, rnn_width=96, dropout=0.2)
    config.hybrid.update(attention=0.5, width=96, attention_width=32)
    config.unpaired.update(paired_share=0.25, domain=1.0, pseudo=0.0)
    return base.with_variant(
        config,
        variant,
        supervised=lambda config: config.unpaired.update(text=0.0, domain=0.0),
        text=lambda config: config.unpaired.update(domain=0.0),
        pseudo=lambda config: config.unpaired.update(domain=0.0, pseudo=1.0, maskings=2),
    )
