"""Parakeet and the relatives of wav2vec 2.0 against `transformers`, both ways, on small models with random weights."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import asr
from asr import demo, transcribe
from asr.audio.features import build_frontend
from asr.decoding import stored
from asr.decoding.options import Search
from asr.pretrained import huggingface
from asr.pretrained.huggingface import tokens
from asr.pretrained.sources import model_folder, open_model, vocabulary_of
from asr.text.vocabulary import Vocabulary
from common.io.errors import Refusal
from common.layers.mode import Mode
from tests.asr.pretrained.test_wav2vec2 import SAMPLES, SMALL, SYMBOLS, VARIANTS

TEXTS = [json.loads(line)["text"] for line in demo.DEV.read_text().splitlines()]
PIECES = ["<unk>", "▁t", "he", "▁the", "▁a", "▁", *"abcdefghijklmnopqrstuvwxyz'"]
MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
FRENCH = ["<s>", "<pad>", "|", *"aeé"]
ENCODER = dict(hidden_size=16, num_attention_heads=2, intermediate_size=24, num_hidden_layers=3, num_mel_bins=16)
RELATIVES = {
    "hubert": ("Hubert", dict(feat_proj_layer_norm=False)),
    "wavlm": ("WavLM", dict(num_buckets=12, max_bucket_distance=20, **VARIANTS["layer"])),
    "mms": ("Wav2Vec2", dict(adapter_attn_dim=3, **VARIANTS["layer"])),  # XLS-R is this without the adapters.
}
FAMILIES = [*RELATIVES, "parakeet"]


def disturbed(model):
    import torch

    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight += 0.2 * (torch.rand_like(weight) if "running_var" in name else torch.randn_like(weight))
    return model.eval()


def numbered(symbols):
    return {symbol: place for place, symbol in enumerate(symbols)}


def save_parakeet(transformers, folder):
    import tokenizers

    encoder = ENCODER | {"subsampling_conv_channels": 4}
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(PIECES) + 1, pad_token_id=len(PIECES), encoder_config=encoder
    )
    disturbed(transformers.ParakeetForCTC(config)).save_pretrained(folder)
    transformers.ParakeetFeatureExtractor(feature_size=16).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbered(PIECES), MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    transformers.ParakeetTokenizer(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)


@pytest.fixture(scope="module")
def folders(transformers, tmp_path_factory):
    import torch

    torch.manual_seed(0)
    made = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    save_parakeet(transformers, made["parakeet"])
    for family, (stem, changes) in RELATIVES.items():
        config = getattr(transformers, f"{stem}Config")(**SMALL, **changes)
        disturbed(getattr(transformers, f"{stem}ForCTC")(config)).save_pretrained(made[family], max_shard_size="9KB")
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(made[family])
        (made[family] / "vocab.json").write_text(json.dumps(numbered(SYMBOLS)))
        assert (made[family] / "model.safetensors.index.json").exists()

    mms = made["mms"]
    (mms / "vocab.json").write_text(json.dumps({"eng": numbered(SYMBOLS), "fra": numbered(FRENCH)}))
    (mms / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    config = transformers.AutoConfig.from_pretrained(mms, vocab_size=len(FRENCH))
    adapters = disturbed(transformers.Wav2Vec2ForCTC(config))._get_adapters()
    french = {name: weight.detach().numpy() for name, weight in adapters.items()}
    safetensors.numpy.save_file(french, mms / "adapter.fra.safetensors")
    return made


def their_emissions(transformers, folder, samples=SAMPLES, **options):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForCTC.from_pretrained(folder, **options)
    return model(**inputs).logits[0].log_softmax(-1).detach().numpy()


def written(model, folder):
    huggingface.write_pretrained(model, vocabulary_of(model), folder)
    return folder


@pytest.mark.parametrize("length", [330, 16000, len(SAMPLES)])
def test_nemos_features_equal_those_of_transformers(transformers, length):
    samples = SAMPLES[-length:] + np.random.default_rng(0).normal(0, 0.01, length).astype(np.float32)
    theirs = transformers.ParakeetFeatureExtractor()(samples, sampling_rate=16000, return_tensors="np")
    frontend = build_frontend("nemo", kind="mel", sample_rate=16000, window_ms=25, hop_ms=10, mels=80)
    np.testing.assert_allclose(frontend(samples), theirs.input_features[theirs.attention_mask], atol=2e-3)
    assert frontend.frames(length / 16000) == theirs.attention_mask.sum()
    assert not frontend(np.zeros(5, np.float32)).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_emissions_equal_those_of_transformers_whatever_is_in_the_batch(transformers, folders, family):
    ours = asr.load(folders[family])
    features = ours.frontend(SAMPLES)
    batch = np.full((2, len(features) * 5 // 4, features.shape[1]), 3, np.float32)
    batch[0, : len(features)] = features
    lengths = np.array([len(features), batch.shape[1]])
    logits = jax.jit(lambda weights: ours.network.bind(weights)(batch, lengths, Mode()))(ours.weights)
    expected = their_emissions(transformers, folders[family])
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0, : len(expected)]), expected, atol=1e-3)


def test_a_language_brings_its_own_adapters_and_symbols(transformers, folders):
    mms = folders["mms"]
    french = asr.load(f"{mms}:fra")
    expected = their_emissions(transformers, mms, target_lang="fra", ignore_mismatched_sizes=True)
    np.testing.assert_allclose(french.emissions(SAMPLES), expected, atol=1e-3)
    assert french.vocabulary.symbols[2:] == (" ", "a", "e", "é")
    for spec, message in [(f"{mms}:fr", "no language 'fr'"), (f"{folders['parakeet']}:fra", "has no languages")]:
        with pytest.raises(Refusal, match=message):
            open_model(spec)


def test_a_language_may_have_its_blank_elsewhere_and_outputs_that_it_does_not_list(transformers, folders, tmp_path):
    mms = shutil.copytree(folders["mms"], tmp_path / "mms")
    (mms / "vocab.json").write_text(json.dumps({"fra": numbered(["a", "e", "|", "[PAD]"])}))
    (mms / "tokenizer_config.json").write_text('{"pad_token": "[PAD]", "target_lang": "fra"}')
    theirs = transformers.Wav2Vec2CTCTokenizer.from_pretrained(mms)
    ours = vocabulary_of(open_model(f"{mms}:fra"))
    assert (len(ours), ours.blank) == (len(FRENCH), theirs.pad_token_id)
    assert ours.decode([0, 3, 1, 2, 0]) == theirs.decode([0, 3, 1, 2, 0]) == "ae a"


def test_a_decoder_that_is_stored_for_one_language_serves_no_other(folders, tmp_path):
    mms = shutil.copytree(folders["mms"], tmp_path / "mms")
    stored.write_search(model_folder(f"{mms}:fra") / stored.FOLDER, Search(beam=3), {})
    assert asr.load(f"{mms}:fra").decoder.options.beam == 3
    assert str(asr.load(mms).decoder) == "greedy"


def test_parakeet_keeps_its_symbols_without_a_tokenizer_config(folders, tmp_path):
    shutil.copytree(folders["parakeet"], tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer_config.json"))
    assert open_model(str(tmp_path / "copy")).assets == open_model(str(folders["parakeet"])).assets


def test_parakeet_splits_text_as_its_own_tokeniser_does(transformers, folders):
    vocabulary = vocabulary_of(open_model(str(folders["parakeet"])))
    theirs = transformers.AutoTokenizer.from_pretrained(folders["parakeet"])
    for text in ["the other athlete's at the theatre", *TEXTS[:5]]:
        assert vocabulary.encode(text) == theirs(text).input_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_runs_what_keel_writes_and_keel_reads_it_back(transformers, folders, family, tmp_path):
    model = open_model(str(folders[family]))
    written(model, tmp_path)
    _, report = transformers.AutoModelForCTC.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    expected = their_emissions(transformers, folders[family])
    np.testing.assert_allclose(their_emissions(transformers, tmp_path), expected, atol=1e-4)
    again = open_model(str(tmp_path))
    assert again.assets == model.assets and again.config.model == model.config.model
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), again.arrays, model.arrays)


@pytest.mark.parametrize(("kind", "new"), [("characters", "ß"), ("characters", "|"), ("sentencepiece", "é")])
@pytest.mark.parametrize("family", ["hubert", "parakeet"])
def test_the_pipeline_writes_keels_text_in_a_new_vocabulary(transformers, folders, family, kind, new, tmp_path):
    texts = [text.replace("e", new) for text in TEXTS]
    vocabulary = Vocabulary.from_texts(texts, kind, size=40)
    model = open_model(str(folders[family]))
    output = np.random.default_rng(0).normal(size=(16, len(vocabulary))).astype(np.float32)
    arrays = model.arrays | {"output.kernel": output, "output.bias": np.zeros(len(vocabulary), np.float32)}
    model.config.tokens.kind = kind
    model = model._replace(arrays=arrays, assets=vocabulary.assets())
    arrays["output.bias"] -= their_emissions(transformers, written(model, tmp_path)).mean(0)  # For a varied text.
    written(model, tmp_path)

    best = their_emissions(transformers, tmp_path).argmax(-1)
    expected = vocabulary.decode(best[np.diff(best, prepend=-1) != 0])
    pipeline = transformers.pipeline("automatic-speech-recognition", str(tmp_path))
    assert pipeline(SAMPLES)["text"].split() == expected.split() != []
    assert pipeline.tokenizer(texts[0]).input_ids == vocabulary.encode(texts[0])
    read_back = tokens.read(str(tmp_path), json.loads((tmp_path / "config.json").read_text()))
    assert read_back.symbols == vocabulary.symbols and read_back.encode(texts[1]) == vocabulary.encode(texts[1])


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"hidden_act": "silu"', '"hidden_act": "gelu"', "has hidden_act=gelu"),
        ("config.json", '"num_hidden_layers": 3', '"num_hidden_layers": 4', "don't fit its config.json"),
        ("config.json", '"num_hidden_layers": 3', '"num_hidden_layers": 2', "which this model lacks"),
        ("config.json", "parakeet_ctc", "parakeet_tdt", "is a parakeet_tdt model"),
        ("preprocessor_config.json", "0.97", "0.5", "has preemphasis=0.5"),
        ("tokenizer.json", '"vocab"', '"other"', "tokenizer.json of"),
    ],
)
def test_a_parakeet_that_keel_would_misread_is_refused(keel, folders, tmp_path, file, old, new, message):
    path = shutil.copytree(folders["parakeet"], tmp_path / "copy") / file
    path.write_text(path.read_text().replace(old, new))
    assert message in keel(transcribe, f"--model={path.parent}", "a.wav", status=2).err
