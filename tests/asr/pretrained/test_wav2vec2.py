"""wav2vec 2.0 against `transformers`, on small models with random weights."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from asr import demo, evaluate, models, train, transcribe
from asr.audio.files import read_audio
from asr.inference.recognizer import Recognizer
from asr.pretrained.sources import open_model as open_pretrained
from common.hardware.devices import Hardware
from common.layers.mode import Mode
from common.layers.network import Network
from common.runs.stored import open_model
from configs import wav2vec2
from tests.asr.test_commands import CLIPS, manifest
from tests.toy import assert_close

SYMBOLS = ["<s>", "<pad>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
SAMPLES = read_audio(CLIPS[0]["audio_filepath"], 16000)
SMALL = dict(hidden_size=16, num_attention_heads=2, intermediate_size=24, num_hidden_layers=2, conv_dim=[8] * 7)
SMALL |= dict(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=4, vocab_size=len(SYMBOLS), pad_token_id=1)
VARIANTS = {"group": {}, "layer": dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)}


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    """By variant: the folder, and PyTorch's model."""
    import torch

    torch.manual_seed(0)
    made = {}
    for name, changes in VARIANTS.items():
        model, folder = (
            transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SMALL, **changes)),
            tmp_path_factory.mktemp(name),
        )
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        model.eval().save_pretrained(folder)
        (folder / "vocab.json").write_text(json.dumps({symbol: n for n, symbol in enumerate(SYMBOLS)}))
        made[name] = folder, model
    return made


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_those_of_transformers_whatever_is_in_the_batch(transformers, saved, variant):
    import torch

    folder, theirs = saved[variant]
    inputs = transformers.Wav2Vec2FeatureExtractor()(SAMPLES, sampling_rate=16000).input_values[0]
    expected = theirs(torch.tensor(inputs)[None]).logits[0].detach().numpy()
    ours = Recognizer(str(folder), Hardware(jax.devices()[:1]))
    batch = np.full((2, len(SAMPLES) + 9999, 1), 3, np.float32)
    batch[0, : len(SAMPLES)] = ours.frontend(SAMPLES)
    run = jax.jit(lambda weights: ours.network.bind(weights)(batch, np.array([len(SAMPLES), batch.shape[1]]), Mode()))
    np.testing.assert_allclose(run(ours.weights)[0, : len(expected)], expected, atol=1e-3)
    np.testing.assert_allclose(ours.emissions(SAMPLES), jax.nn.log_softmax(expected), atol=1e-3)
    assert len(ours.emissions(SAMPLES[:50])) == 1 and ours.vocabulary.blank == 1


def test_pytorchs_own_file_gives_the_same_model(saved, tmp_path):
    import torch

    folder, theirs = saved["layer"]
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(theirs.state_dict(), copy / "pytorch_model.bin")
    for spec in copy, copy / "pytorch_model.bin":
        np.testing.assert_equal(open_pretrained(str(spec)).arrays, open_pretrained(str(folder)).arrays)


def test_evaluate_hears_in_a_batch_what_transcribe_hears_alone(keel, saved, tmp_path):
    flags = f"--model={saved['group'][0]}", "--json"
    results = keel(transcribe, *flags, *(clip["audio_filepath"] for clip in CLIPS[:2])).json["results"]
    clips = [clip | {"text": result["text"]} for clip, result in zip(CLIPS, results, strict=False)]
    assert all(result["text"] for result in results)
    keel(evaluate, *flags, f"--manifest={manifest(tmp_path / 'm.jsonl', clips)}", f"--hypotheses={tmp_path / 'h'}")
    rows = [json.loads(line) for line in (tmp_path / "h").read_text().splitlines()]
    assert [row["hypothesis"] for row in rows] == [result["text"] for result in results]


def test_fine_tuning_takes_its_own_recipe_and_leaves_the_extractor_alone(keel, saved, tmp_path):
    folder = shutil.copytree(saved["group"][0], tmp_path / "source")
    clips = manifest(tmp_path / "m.jsonl", CLIPS[:3])
    flags = f"--init_from_pretrained_model={folder}", f"--train_manifest={clips}", f"--dev_manifest={clips}"
    flags += f"--workdir={tmp_path / 'run'}", "--total_step=2", "--config.data.buckets=1", "--devices=0"
    keel(train, *flags, "--max_minutes=1e-9", status=75)
    before = Recognizer(str(folder), Hardware(jax.devices()[:1])).weights.named()
    shutil.rmtree(folder)
    keel(train, *flags)
    tuned = open_model(str(tmp_path / "run"), "asr")
    changed = {name.split(".")[0] for name, array in tuned.arrays.items() if not np.array_equal(array, before[name])}
    assert changed == {"projection", "positions", "norm", "layers", "output"} and tuned.config.learning_rate == 1e-4
    assert_close(tuned.arrays, jax.device_get(before), 0.01)


def test_a_model_with_no_symbols_cannot_transcribe_but_can_be_fine_tuned(keel, saved, tmp_path):
    folder = shutil.copytree(saved["layer"][0], tmp_path / "source")
    (folder / "vocab.json").unlink()
    assert "no vocab.json" in keel(transcribe, f"--model={folder}", CLIPS[0]["audio_filepath"], status=2).err
    flags = f"--init_from_pretrained_model={folder}", f"--train_manifest={demo.DEV}", f"--workdir={tmp_path / 'run'}"
    flags += "--config=configs/ds2.py", "--config.data.buckets=1", "--batch_size=2", "--devices=0", "--dry_run"
    ran = keel(train, *flags)
    assert "starting afresh: ' ' 'a'" in ran.err and "configs/wav2vec2.py may suit it better" in ran.err


def test_another_model_or_a_mismatch_is_refused_by_name(keel, saved, tmp_path):
    folder = shutil.copytree(saved["group"][0], tmp_path / "source")
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    del arrays["wav2vec2.encoder.layers.1.attention.k_proj.bias"]
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    assert "it lacks layers.1.attention.key.bias" in keel(transcribe, f"--model={folder}", "a.wav", status=2).err
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    assert "is a whisper model" in keel(transcribe, f"--model={folder}", "a.wav", status=2).err


def test_frozen_layers_cost_no_backward_pass():
    options = {**wav2vec2.get_config().model, "convolutions": ((8, 10, 5),), "width": 32, "heads": 2, "layers": 4}

    def products(frozen, gradient):
        net = Network(lambda rngs: models.build_model(**options, bins=1, symbols=5, rngs=rngs), frozen)

        def total(params, stats):
            return net.bind(net.shapes.replacing(params | stats))(np.ones((1, 99, 1)), np.array([99]), Mode()).sum()

        lowered = jax.jit(jax.value_and_grad(total) if gradient else total).lower(*net.shapes)
        return lowered.as_text().count("dot_general")

    forward = products((), False)
    # The output layer has one gradient, and a layer that trains has two for each of its 8 products, or fewer.
    assert products(wav2vec2.lower_layers(4), True) == forward + 1
    assert forward + 8 < products(wav2vec2.lower_layers(3), True) <= forward + 2 + 16
