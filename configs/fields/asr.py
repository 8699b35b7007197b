"""The speech fields, and those of each of its models."""

from typing import Any

from common.config.declarations import Change, Code, Declarations, Field, Section
from common.config.limits import (
    BELOW_ONE,
    MOST_LAYERS,
    MOST_WIDTH,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    UP_TO_ONE,
    Rule,
    one_of,
    up_to,
    zero_to,
)

_PATHS: Rule = (
    lambda paths: all(path and isinstance(path, str) for path in paths),
    "a list of paths (write a folder named 2024 as ./2024)",
)
_LAYERS = up_to(MOST_LAYERS)
_WIDTH = up_to(MOST_WIDTH)
_DECIBELS: Rule = (lambda pair: len(pair) == 2 and -200 <= pair[0] <= pair[1] <= 200, "(least, most) in dB")


def _are_strides(pairs: Any) -> bool:
    return all(len(pair) == 2 and all(0 < size <= 1000 for size in pair) for pair in pairs)


def _are_kernels(pairs: Any) -> bool:
    return _are_strides(pairs) and all(size % 2 for pair in pairs for size in pair)


def _are_convolutions(shapes: Any) -> bool:
    return bool(shapes) and all(len(shape) == 3 and min(shape) > 0 and shape[2] <= 1000 for shape in shapes)


def _is_range(pair: Any) -> bool:
    return len(pair) == 2 and all(type(size) is int for size in pair) and 0 < pair[0] <= pair[1] <= 10_000


FIELDS: Declarations = {
    "recompute_scores": Field(
        True,
        "On a GPU, compute attention scores again for the gradient, to save memory. It changes only rounding.",
        before=True,
        change=Change.FREE,
    ),
    "loss_per": Field(
        "label",
        "What CTC is averaged over. With paddle, the value is as with utterance, and the gradient is the batch's sum "
        "of (an utterance's gradient / its frames).",
        one_of("label", "utterance", "paddle"),
    ),
    "loss": Section("CTC, and the terms beside it."),
    "loss.ctc": Field(1.0, "Multiplies CTC's weight. At 0, your own terms replace it.", NOT_NEGATIVE, before=1.0),
    "loss.ctc_form": Field(
        "auto",
        "How training computes CTC, which changes only rounding. auto is closed on a GPU, and optax elsewhere.",
        one_of("auto", "optax", "closed"),
        before="auto",
        change=Change.FREE,
    ),
    "loss.inter_ctc": Field(
        0.0, "Intermediate CTC: the share of the loss, as 0.3, that is on the middle layer.", BELOW_ONE, before=0.0
    ),
    "loss.consistency": Field(
        0.0,
        "The weight of CR-CTC, as 0.2. Each clip is then run twice, under different masks.",
        NOT_NEGATIVE,
        before=0.0,
    ),
    "loss.terms": Field(
        {},
        "Your own terms, as `{name: use(function, weight=...)}`.",
        (lambda terms: isinstance(terms, dict), "a dict, as {name: use(function)}"),
        before={},
        change=Change.STEPS,
        code=Code.TRAINING,
    ),
    "hybrid": Section("The attention decoder of a CTC/attention hybrid."),
    "hybrid.attention": Field(0.0, "Its share of the loss, as 0.5. At 0 there is none.", BELOW_ONE, before=0.0),
    "hybrid.label_smoothing": Field(0.1, "Label smoothing in its loss.", BELOW_ONE, before=0.1),
    "hybrid.width": Field(128, "The width of its LSTM.", POSITIVE, before=128),
    "hybrid.attention_width": Field(64, "The width of its attention.", POSITIVE, before=64),
    "hybrid.location_channels": Field(8, "Filters of its location-aware attention.", POSITIVE, before=8),
    "hybrid.location_reach": Field(12, "The frames that they see to either side.", NOT_NEGATIVE, before=12),
    "hybrid.dropout": Field(0.1, "Its dropout rate.", BELOW_ONE, before=0.1),
    "unpaired": Section("Semi-supervised training.", Change.STEPS),
    "unpaired.speech": Field(
        (), "Audio with no transcripts: folders, lists or manifests.", _PATHS, before=(), private=True
    ),
    "unpaired.sentences": Field((), "Text with no audio: one sentence a line.", _PATHS, before=(), private=True),
    "unpaired.paired_share": Field(
        1.0,
        "With neither named: only this share of the speakers stays paired, and the rest supply both.",
        UP_TO_ONE,
        before=1.0,
    ),
    "unpaired.max_labels": Field(400, "Longer sentences are left out.", POSITIVE, before=400),
    "unpaired.start": Field(0.4, "The share of the run that is supervised only.", BELOW_ONE, before=0.4),
    "unpaired.maskings": Field(
        1,
        "How many times SpecAugment is applied to untranscribed audio. The teacher's input has none.",
        NOT_NEGATIVE,
        before=1,
    ),
    "unpaired.text": Field(0.5, "The weight of the text reconstruction loss.", NOT_NEGATIVE, before=0.5),
    "unpaired.text_masks": Field(0.3, "The share of a sentence's labels that it masks.", BELOW_ONE, before=0.3),
    "unpaired.domain": Field(
        0.0, "The weight of the distance between encoded speech and encoded text.", NOT_NEGATIVE, before=0.0
    ),
    "unpaired.distance": Field("mmd", "That distance.", one_of("mmd", "gaussian_kl"), before="mmd"),
    "unpaired.pseudo": Field(1.0, "The weight of the loss on the EMA teacher's labels.", NOT_NEGATIVE, before=1.0),
    "unpaired.confidence": Field(
        0.8, "The least mean probability of a pseudo-label's frames that aren't blank.", SHARE, before=0.8
    ),
    "unpaired.beam": Field(2, "The beam of the joint search that makes a hybrid's pseudo-labels.", POSITIVE, before=2),
    "unpaired.ctc_weight": Field(0.5, "CTC's share in that search.", SHARE, before=0.5),
    "data.train_manifest": Field(
        (), "Corpora to train on, in any form that Keel reads. None means the demo.", _PATHS, private=True
    ),
    "data.train_weights": Field(
        (),
        "Each corpus's share of an epoch, as 3,1; by default its size.",
        (lambda weights: all(0 < weight < 1e12 for weight in weights), "numbers above 0"),
    ),
    "data.dev_manifest": Field(
        (), "Corpora to score, each on its own. The first picks the best checkpoint.", _PATHS, private=True
    ),
    "data.dev_fraction": Field(0.1, "The share held out of training when no dev set is named.", BELOW_ONE),
    "data.min_duration": Field(0.0, "Leave out training clips under this many seconds.", NOT_NEGATIVE),
    "data.max_duration": Field(60.0, "Leave out training clips over this many seconds.", POSITIVE),
    "data.duration_tolerance": Field(0.25, "Seconds by which a listed duration may differ from the audio's."),
    "data.vocab_path": Field(
        "", "The symbols, one a line; by default the pretrained model's, or the training text's.", private=True
    ),
    "data.mean_std_path": Field(
        "", "Statistics for Paddle's features; by default the pretrained model's, or measured.", private=True
    ),
    "data.extra_fields": Field(
        (),
        "Other fields of the training manifest that reach `rows`: numbers, lists of numbers, or text as integer ids.",
        (lambda names: all(name and isinstance(name, str) for name in names), "names, such as speaker,snr"),
        before=(),
    ),
    "data.columns": Field(
        "",
        "What each column of a list is, as `audio,text,speaker`, where `_` skips one. Or by name, as `text=caption`.",
        before="",
        change=Change.FREE,  # What it changes shows in the examples, which a resume compares.
        private=True,
    ),
    "data.channel": Field(
        -1,
        "The channel to read, from 0, where the list names none. -1 is the mean of all.",
        (lambda channel: channel >= -1, "-1, or a channel from 0"),
        before=-1,
    ),
    "data.ffmpeg": Field(
        True,
        "Use the clips that only FFmpeg decodes. A run that began without them resumes without them.",
        before=False,
    ),
    "data.allow_commands": Field(False, "Run the commands in a Kaldi wav.scp."),
    "data.batch_seconds": Field(
        0.0, "Fill each batch with this much padded audio, in place of batch_size clips.", NOT_NEGATIVE
    ),
    "data.buckets": Field(
        0, "How many padded lengths. Each is compiled once. 0 means 4, or 8 for over two hours of audio.", zero_to(1000)
    ),
    "data.bucket_frames": Field(
        (),
        "The padded lengths themselves, for training, in place of fitted ones.",
        (lambda edges: all(type(edge) is int and edge > 0 for edge in edges), "whole numbers above 0"),
    ),
    "data.shuffle": Field(
        "buckets",
        "Keel's shuffling method, or one of Paddle's.",
        one_of("buckets", "instance_shuffle", "batch_shuffle", "batch_shuffle_clipped"),
    ),
    "data.sortagrad": Field(True, "Run the first epoch shortest first, unless the weights are pretrained."),
    "text": Section("Text normalisation."),
    "text.lowercase": Field(True, "Put transcripts in lower case."),
    "text.uppercase": Field(False, "Put them in upper case. It wins over lowercase."),
    "text.strip_punctuation": Field(True, "Remove punctuation. An apostrophe inside a word stays."),
    "text.keep": Field("", "Punctuation that is not removed, such as -%."),
    "text.language": Field(
        "",
        "In tr and az, I has no dot in lower case. In uz, haw, sm, to and ty, an apostrophe may be a letter.",
    ),
    "text.markers": Field(
        "drop",
        "What becomes of `[noise]`, `<unk>` and HTML: drop, keep each as one symbol, or read them as text.",
        one_of("drop", "keep", "text"),
        before="text",
    ),
    "text.version": Field(
        2,
        "The rules that the model was trained with. 1 upper-cases ß as SS, and tells fewer apostrophes apart.",
        one_of(1, 2),
        before=1,
    ),
    "tokens": Section("The tokeniser."),
    "tokens.kind": Field(
        "characters",
        "characters, bigraphemes (the pairs of letters in each word), sentencepiece, or `use(Class)`.",
        code=Code.INFERENCE,
    ),
    "tokens.size": Field(
        256, "The most symbols that SentencePiece may have. It is trained on the transcripts.", POSITIVE, before=256
    ),
    "tokens.blank_last": Field(False, "Make CTC's blank the last symbol and not the first, unless vocab_path has it."),
    "features": Section("The front end."),
    "features.kind": Field(
        "mel",
        "mel or linear: the logarithm of that power spectrum. mfcc: 13, with two differences. waveform: the samples, "
        "standardised over the clip, as one frame each. raw: the same as they are.",
    ),
    "features.convention": Field(
        "librosa",
        "librosa: centred frames, standardised over the clip. paddle: whole frames, over the corpus. "
        "nemo: Parakeet's, with pre-emphasis. causal: for streaming, with gain control and the corpus's statistics.",
    ),
    "features.sample_rate": Field(16000, "Audio at any other rate is resampled.", up_to(1_000_000)),
    "features.window_ms": Field(25.0, "A frame's length.", zero_to(2000)),
    "features.hop_ms": Field(10.0, "The step from one frame to the next.", zero_to(2000)),
    "features.mels": Field(40, "Mel bins.", zero_to(2000)),
    "augment": Section("Augmentation.", Change.STEPS),
    "augment.speeds": Field(
        (0.9, 1.0, 1.1),
        "Speed perturbation: each epoch plays each clip at one of these.",
        (lambda speeds: 0.25 <= min(speeds) <= max(speeds) <= 4, "one or more from 0.25 to 4"),
    ),
    "augment.frequency_masks": Field(2, "SpecAugment's frequency masks.", zero_to(1000)),
    "augment.frequency_width": Field(0.15, "The widest, as a share of the bins.", SHARE),
    "augment.time_masks": Field(1.0, "SpecAugment's time masks, for each second of speech.", zero_to(1000)),
    "augment.time_width": Field(10, "The longest, in frames.", NOT_NEGATIVE),
    "augment.impulse_manifest": Field(
        "", "Room responses to reverberate with: a list, or a folder of audio.", private=True
    ),
    "augment.impulse_probability": Field(0.3, "How often a clip is reverberated.", SHARE),
    "augment.noise_manifest": Field("", "Noises to add: a list, or a folder of audio.", private=True),
    "augment.noise_probability": Field(0.5, "How often one is added.", SHARE),
    "augment.noise_snr": Field((5.0, 20.0), "The signal-to-noise ratio.", _DECIBELS),
    "augment.gain_db": Field(
        (0.0, 0.0), "A random gain for each clip. Only causal and raw features show it.", _DECIBELS, before=(0.0, 0.0)
    ),
    "augment.effects": Field(
        "", "Paddle's augmentation file, or its JSON. These come before the reverberation and the noise.", private=True
    ),
    "augment.transforms": Field(
        (), "Your own transforms of the audio, as `[use(function)]`.", before=(), code=Code.TRAINING
    ),
    "augment.max_stretch": Field(
        1.0,
        "The most that your transforms multiply a clip's length by. Batches leave that much room.",
        (lambda factor: 1 <= factor <= 100, "from 1 to 100"),
        before=1.0,
    ),
    "augment.max_added_seconds": Field(0.0, "The most seconds that they add, besides that.", zero_to(3600), before=0.0),
    "decoder": Section("The search that is stored with the model.", Change.FREE),
    "decoder.lm": Field(
        "",
        "The beam search's language model: an ARPA file, or transcripts to build one from the training text. "
        "None means greedy decoding.",
        before="",
        private=True,
    ),
    "decoder.order": Field(3, "The order of a language model that is built.", POSITIVE, before=3),
    "decoder.lexicon": Field(False, "Allow only the language model's words.", before=False),
    "decoder.beam": Field(64, "The beam's width.", POSITIVE, before=64),
    "decoder.lm_weight": Field(0.5, "The language model's weight.", NOT_NEGATIVE, before=0.5),
    "decoder.word_bonus": Field(1.0, "The word insertion bonus.", before=1.0),
    "decoder.tune": Field(True, "Tune those two on the first dev set, starting from their values.", before=True),
    "decoder.window_seconds": Field(
        30.0,
        "Audio over twice this long is transcribed in chunks of this length.",
        (lambda seconds: 2 <= seconds <= 1e12, "2 or more, and finite"),
        before=30.0,
    ),
    "decoder.joint": Section(
        "A hybrid's joint CTC/attention search, where there is no language model.", Change.SCORING
    ),
    "decoder.joint.beam": Field(8, "The beam's width.", POSITIVE, before=8),
    "decoder.joint.ctc_weight": Field(0.5, "CTC's share of the score.", SHARE, before=0.5),
    "decoder.joint.max_length": Field(1.0, "The most labels that a text has for each frame.", UP_TO_ONE, before=1.0),
    "stream": Section("Streaming recognition, with a model that was trained for it.", Change.FREE),
    "stream.chunk_ms": Field(640, "The chunk size, unless another is asked for.", up_to(10_000), before=640),
    "stream.pause_seconds": Field(1.2, "So long with nothing written ends an utterance.", up_to(600), before=1.2),
    "stream.longest_seconds": Field(
        20.0,
        "An utterance that gets this long is cut, at a gap between two words.",
        (lambda seconds: 2 <= seconds <= 600, "from 2 to 600"),
        before=20.0,
    ),
    "model": Section("The encoder. Its other fields are those of the model that is named."),
    "model.name": Field(
        "deepspeech2",
        "deepspeech2, conformer, fastconformer, wav2vec2, streaming_deepspeech2, streaming_conformer, or `use(Class)`.",
        code=Code.INFERENCE,
    ),
}

_DROPOUT = Field(0.1, "The dropout rate.", BELOW_ONE)
_CONFORMER: Declarations = {
    "model.subsampling": Field(4, "Input frames for each output frame.", one_of(2, 4, 8)),
    "model.conv_channels": Field(32, "Channels of the convolutions that subsample.", _WIDTH),
    "model.layers": Field(6, "Conformer blocks.", _LAYERS),
    "model.width": Field(96, "The model's dimension.", _WIDTH),
    "model.heads": Field(4, "Attention heads.", POSITIVE),
    "model.hidden": Field(384, "The width of the feed-forward layers.", _WIDTH),
    "model.kernel_size": Field(
        15, "Frames in each block's convolution.", (lambda size: size > 0 and size % 2, "odd, and above 0")
    ),
    "model.attention": Field("rotary", "The position encoding: rotary or relative."),
    "model.dropout": _DROPOUT,
}

_CHUNKS: Declarations = {
    "model.left_context": Field(64, "The output frames before a chunk that it attends to.", up_to(10_000)),
    "model.chunk_frames": Field(
        (4, 24),
        "Training draws each clip's chunk size, in output frames, from this range.",
        (_is_range, "(least, most), in whole numbers from 1 to 10,000"),
    ),
    "model.full_context": Field(0.25, "The share of clips that training runs whole, as offline use does.", SHARE),
}
_DEEPSPEECH2: Declarations = {
    "model.conv_channels": Field(32, "Channels of each convolution.", _WIDTH),
    "model.conv_kernels": Field(
        ((5, 5), (5, 5)),
        "One kernel for each convolution.",
        (_are_kernels, "(time, frequency) pairs of odd sizes under 1,000"),
    ),
    "model.conv_strides": Field(
        ((2, 2), (2, 2)), "Their strides.", (_are_strides, "(time, frequency) pairs above 0 and at most 1,000")
    ),
    "model.conv_cap": Field(20.0, "Where their ReLU is clipped.", POSITIVE),
    "model.cell": Field("gru", "gru, lstm, rnn, paddle_gru or paddle_rnn."),
    "model.rnn_layers": Field(3, "Recurrent layers.", _LAYERS),
    "model.rnn_width": Field(128, "The width of each recurrent direction.", _WIDTH),
    "model.share_inputs": Field(False, "One input projection for a simple RNN's two directions."),
    "model.residual": Field(True, "A residual connection around each recurrent layer after the first."),
    "model.dense_width": Field(0, "The width of a hidden layer before the output. 0 means none.", NOT_NEGATIVE),
    "model.dropout": _DROPOUT,
}

MODELS: dict[str, Declarations] = {
    "deepspeech2": _DEEPSPEECH2,
    "streaming_deepspeech2": _DEEPSPEECH2,
    "conformer": _CONFORMER,
    "fastconformer": _CONFORMER,
    "streaming_conformer": {**_CONFORMER, **_CHUNKS},
    "wav2vec2": {
        "model.convolutions": Field(
            ((512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2),
            "The feature extractor.",
            (_are_convolutions, "(channels, size, stride) for each layer, above 0 and with a stride of at most 1,000"),
        ),
        "model.conv_bias": Field(False, "Whether its convolutions have biases."),
        "model.conv_norm": Field(
            "group",
            "GroupNorm on its first convolution, over the clip, or LayerNorm on each, frame by frame.",
            one_of("group", "layer"),
        ),
        "model.position_size": Field(128, "The kernel of the positional convolution.", POSITIVE),
        "model.position_groups": Field(16, "Its groups.", POSITIVE),
        "model.layers": Field(12, "Transformer layers.", _LAYERS),
        "model.width": Field(768, "The model's dimension.", _WIDTH),
        "model.heads": Field(12, "Attention heads.", POSITIVE),
        "model.hidden": Field(3072, "The width of the feed-forward layers.", _WIDTH),
        "model.norm_first": Field(False, "Pre-norm layers, as in the large models."),
        "model.epsilon": Field(1e-5, "LayerNorm's epsilon.", POSITIVE),
        "model.projection_norm": Field(True, "A LayerNorm after the extractor, which some HuBERTs lack.", before=True),
        "model.adapter_width": Field(
            0, "The width of MMS's language adapter after each layer. 0 means none.", zero_to(MOST_WIDTH), before=0
        ),
        "model.relative_buckets": Field(
            0, "The buckets of WavLM's relative position bias. 0 means none.", zero_to(MOST_WIDTH), before=0
        ),
        "model.relative_distance": Field(800, "The frames past which they tell no distance apart.", _WIDTH, before=800),
        "model.dropout": _DROPOUT,
    },
}
