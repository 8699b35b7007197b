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
    # What CTC is averaged over: label, utterance, or paddle. That reports the mean for an utterance, and follows
    # the batch's sum of each one's gradient over its frames.
    config.loss_per = "label"
    config.loss = dict(
        inter_ctc=0.0,  # The share of the loss that is CTC on the layer halfway up, as 0.3.
        consistency=0.0,  # The weight of CR-CTC, as 0.2. Each clip is then run twice, under different masks.
    )
    config.hybrid = dict(
        attention=0.0,  # The share of the loss that is an attention decoder's, as 0.5. At 0 there is none.
        label_smoothing=0.1,
        width=128,  # Of its LSTM.
        attention_width=64,
        location_channels=8,  # Filters over the weights that it last attended with,
        location_reach=12,  # which see this many frames to either side.
        dropout=0.1,
    )
    config.unpaired = dict(
        speech=(),  # Audio with no transcripts: folders, lists or manifests.
        sentences=(),  # Files of one sentence a line.
        paired_share=1.0,  # With neither named: only this share of the speakers stays paired, and the rest make both.
        max_labels=400,  # Longer sentences are left out.
        start=0.4,  # The share of the run that is supervised only.
        maskings=1,  # How many times SpecAugment is applied to unpaired audio. A teacher hears it unmasked.
        text=0.5,  # The weight of spelling out a sentence from its own encoding,
        text_masks=0.3,  # with this share of its labels hidden.
        domain=0.0,  # The weight of the distance between encoded speech and encoded text,
        distance="mmd",  # which is mmd or gaussian_kl.
        pseudo=1.0,  # The weight of the loss on the labels that the averaged weights give to the audio,
        confidence=0.8,  # where their frames that aren't blank have this mean probability.
        beam=2,  # Of the joint search that gives a hybrid those labels,
        ctc_weight=0.5,  # and CTC's share in it.
    )

    config.data.update(
        train_manifest=(),  # Corpora, in any form that Keel reads. None means the demo.
        train_weights=(),  # Each corpus's share of an epoch. None means by size.
        dev_manifest=(),  # Each is scored on its own, and the first picks the best checkpoint.
        dev_fraction=0.1,  # Held out of training when no dev set is named.
        min_duration=0.0,  # Training clips outside this range, in seconds, are left out.
        max_duration=60.0,
        duration_tolerance=0.25,  # Seconds by which a listed duration may differ from the audio's.
        vocab_path="",  # One symbol a line. Empty means those of the training text, or the pretrained model's.
        mean_std_path="",  # For Paddle's features. Empty means the pretrained model's, or else measured.
        allow_commands=False,  # Whether to run the commands in a Kaldi wav.scp.
        batch_seconds=0.0,  # Fill each batch with this much padded audio, in place of batch_size clips.
        buckets=0,  # Padded lengths. Each is compiled once. 0 means 4, or 8 for over two hours of audio.
        bucket_frames=(),  # The padded lengths themselves, for training, in place of fitted ones.
        shuffle="buckets",  # Or Paddle's instance_shuffle, batch_shuffle or batch_shuffle_clipped.
        sortagrad=True,  # The first epoch runs shortest first, unless the weights are pretrained.
    )
    config.text = dict(
        lowercase=True,
        uppercase=False,  # It wins over lowercase.
        strip_punctuation=True,  # An apostrophe inside a word stays.
        keep="",  # Punctuation that is not stripped, such as "-%".
        language="",  # Only tr and az change anything: their capital I has no dot in lower case.
    )
    config.tokens = dict(
        kind="characters",  # Or bigraphemes: the pairs of letters in each word. Or sentencepiece.
        size=256,  # The most symbols that SentencePiece may have. It is trained on the transcripts.
        blank_last=False,  # Whether CTC's blank is the last symbol and not the first, unless vocab_path places it.
    )
    config.features = dict(
        # mel or linear: the logarithm of either power spectrum. mfcc: 13, with two differences. waveform: the
        # samples, standardised over the clip, as one frame each. raw: the same as they are.
        kind="mel",
        convention="librosa",  # Centred frames, standardised over the clip. Or paddle: whole ones, over the corpus.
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
        impulse_manifest="",  # Room responses to reverberate with: a list, or a folder of audio.
        impulse_probability=0.3,
        noise_manifest="",  # Sounds to add, likewise.
        noise_probability=0.5,
        noise_snr=(5.0, 20.0),  # In dB.
        effects="",  # Paddle's augmentation file, or its JSON. These come before the reverberation and the noise.
    )
    config.decoder = dict(
        # The language model of a beam search that is stored with the model: "transcripts" builds one from the
        # training set's, or name an ARPA file. Empty means greedy decoding.
        lm="",
        order=3,  # Of one that is built.
        lexicon=False,  # Whether to allow only the language model's words.
        beam=64,
        lm_weight=0.5,
        word_bonus=1.0,
        tune=True,  # Search the weights on the first dev set, starting from those.
        window_seconds=30.0,  # Audio over twice as long is heard in windows of this length.
        # A hybrid's search, where there is no language model. A text has at most max_length labels a frame.
        joint=dict(beam=8, ctc_weight=0.5, max_length=1.0),
    )
    config.model = dict(
        name="deepspeech2",
        conv_channels=32,
        conv_kernels=((5, 5), (5, 5)),  # (time, frequency), one pair for each convolution.
        conv_strides=((2, 2), (2, 2)),
        conv_cap=20.0,  # Of their ReLU.
        cell="gru",  # gru, lstm, rnn, paddle_gru or paddle_rnn.
        rnn_layers=3,
        rnn_width=128,  # For each direction.
        share_inputs=False,  # One input projection for both directions. Only a simple RNN heeds it.
        residual=True,  # Around each recurrent layer after the first.
        dense_width=0,  # Of a hidden layer before the output. 0 means none.
        dropout=0.1,
    )
    return base.with_variant(config, variant, large=_large)


def _large(config: ConfigDict) -> None:
    config.update(batch_size=64, num_epoch=50, learning_rate=5e-4, eval_every=2000, checkpoint_every=1000)
    config.features.update(kind="linear", window_ms=20.0)
    config.model.update(conv_kernels=((11, 41), (11, 21)), conv_strides=((3, 2), (1, 2)), rnn_width=1024)
