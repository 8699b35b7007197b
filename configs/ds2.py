"""DeepSpeech2 for a small corpus, from minutes to some hours of speech. It documents the speech fields.

    python -m asr.train --config=configs/ds2.py    # the synthetic demo
    python -m asr.train --config=configs/ds2.py --train_manifest=M --workdir=runs/mine

`configs/ds2.py:large` is the full-size model, for hundreds of hours on accelerators.
"""

from ml_collections import ConfigDict

from configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.task = "asr"
    config.num_epoch = 40
    config.min_step = 1200
    config.learning_rate = 3e-3
    config.eval_every = config.checkpoint_every = 250

    config.data.update(
        train_manifest=(),  # Corpora, in any form that Keel reads. None means the demo.
        train_weights=(),  # Each corpus's share of an epoch. None means by size.
        dev_manifest=(),  # Each is scored on its own, and the first picks the best checkpoint.
        dev_fraction=0.1,  # Held out of training when no dev set is named.
        min_duration=0.0,  # Training clips outside this range, in seconds, are left out.
        max_duration=60.0,
        duration_tolerance=0.25,  # Seconds by which a listed duration may differ from the audio's.
        vocab_path="",  # One symbol a line. Empty means the characters of the training text.
        allow_commands=False,  # Whether to run the commands in a Kaldi wav.scp.
        batch_seconds=0.0,  # Fill each batch with this much padded audio, in place of batch_size clips.
        buckets=0,  # Padded lengths. Each is compiled once. 0 means 4, or 8 for over two hours of audio.
        sortagrad=True,  # The first epoch runs shortest first, unless the weights are pretrained.
    )
    config.text = dict(
        lowercase=True,
        strip_punctuation=True,  # An apostrophe inside a word stays.
        keep="",  # Punctuation that is not stripped, such as "-%".
        language="",  # Only tr and az change anything: their capital I has no dot in lower case.
    )
    config.features = dict(
        kind="mel",  # mel or linear: the logarithm of either power spectrum.
        sample_rate=16000,  # Audio at any other rate is resampled.
        window_ms=25.0,
        hop_ms=10.0,
        mels=40,
    )
    config.augment = dict(
        speeds=(0.9, 1.0, 1.1),  # Each epoch plays each clip at one of these.
        frequency_masks=2,  # SpecAugment.
        frequency_width=0.15,  # The widest mask, as a share of the bins.
        time_masks=1.0,  # For each second of speech.
        time_width=10,  # The longest mask, in frames.
    )
    config.model = dict(
        name="deepspeech2",
        conv_channels=32,
        conv_kernels=((5, 5), (5, 5)),  # (time, frequency), one pair for each convolution.
        conv_strides=((2, 2), (2, 2)),
        cell="gru",  # gru, lstm or rnn.
        rnn_layers=3,
        rnn_width=128,  # For each direction.
        residual=True,  # Around each recurrent layer after the first.
        dropout=0.1,
    )
    return base.with_variant(config, variant, large=_large)


def _large(config: ConfigDict) -> None:
    config.update(batch_size=64, num_epoch=50, learning_rate=5e-4, eval_every=2000, checkpoint_every=1000)
    config.features.update(kind="linear", window_ms=20.0)
    config.model.update(conv_kernels=((11, 41), (11, 21)), conv_strides=((3, 2), (1, 2)), rnn_width=1024)
