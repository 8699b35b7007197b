"""A researcher's own terms, transforms, fields, model and tokeniser, through `asr.fit` and through a recipe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jiwer
import numpy as np
import pytest
import scipy.special

import asr
from asr import export, train
from asr.task import Setup, SpeechTask
from common import Mode, Refusal, Term, use
from common.config import recipes
from common.data.examples import ExampleIndex
from common.layers import Dense
from common.layers.network import Network
from configs import ds2
from examples import speech_term_and_transform as example
from tests import toy
from tests.asr.test_commands import CLIPS, manifest

ROOT = Path(__file__).parents[2]


def tiny(folder, clips=CLIPS[:4], **fields):
    listed = manifest(folder / "clips.jsonl", clips)
    config = ds2.get_config()
    config.update(workdir=str(folder / "run"), total_step=2, batch_size=4, log_every=1, devices=(0,))
    config.data.update(train_manifest=[listed], dev_manifest=[listed], buckets=1)
    config.model.update(conv_channels=2, rnn_width=4, rnn_layers=2, conv_kernels=((3, 3),), conv_strides=((4, 4),))
    config.update_from_flattened_dict({name.replace("__", "."): value for name, value in fields.items()})
    return config


def task_of(config):
    """As `asr.fit` makes it, with no step compiled."""
    config.data.update({name: list(map(str, config.data[name])) for name in ("train_manifest", "dev_manifest")})
    config, given = recipes.from_program(config, "asr")
    Setup().configure(config, given)
    return SpeechTask(config, ExampleIndex()), config


def first_rows(task):
    plan = task.batches.plan(0)
    return plan, [task.batches.load(item, np.random.default_rng(0)) for item in plan.items]


def line_of(code, offset=0):
    function = code.__init__ if isinstance(code, type) and "__init__" in vars(code) else code
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def trace_loss(task):
    network = Network(task.build_model)
    rows = {name: np.stack([blank] * 2) for name, blank in task.batches.plan(0).blank.items()}
    return jax.eval_shape(lambda weights: task.loss(network.bind(weights), rows, Mode()), network.shapes)


def test_the_example_trains_and_scores_each_utterance(tmp_path, capsys):
    config = tiny(tmp_path)
    run = example.main(config)
    assert "The worst utterance is" in capsys.readouterr().out
    assert config.data.train_manifest == (tmp_path / "clips.jsonl",)
    lines = toy.metrics_lines(tmp_path / "run", "train")
    assert len(lines) == 2
    assert lines[0]["loss"] == pytest.approx(lines[0]["loss_ctc"] + 0.1 * lines[0]["loss_entropy"], rel=1e-4)

    scores = run.model.evaluate(tmp_path / "clips.jsonl")
    assert scores.metrics["wer"] == run.metrics["wer"]
    assert [one["file"] for one in scores.examples] == [clip["audio_filepath"] for clip in CLIPS[:4]]
    for one in scores.examples:
        assert one["wer"] == one["errors"] / one["words"] == jiwer.wer(one["reference"], one["hypothesis"])

    config.loss.terms.entropy.weight = 0.3
    with pytest.raises(Refusal, match=r"config.loss.terms.entropy.weight: 0.1 -> 0.3"):
        asr.fit(config)


def test_a_term_sees_only_real_frames_and_its_rows_follow_both_views(tmp_path):
    seen = {}

    def spy(outputs, rows):
        seen.update(mask=outputs.mask, log_probs=outputs.log_probs, logits=outputs.logits, rows=rows)
        seen.update(layers=outputs.layers)
        return example.entropy(outputs, rows)

    config = tiny(tmp_path, loss__consistency=0.2, hybrid__attention=0.3, data__extra_fields=["speaker"])
    config.hybrid.update(width=4, attention_width=4, location_reach=1)
    config.loss.terms = {"entropy": use(spy, weight=0.5)}
    task, _ = task_of(config)
    network = Network(task.build_model)
    rows = {name: np.stack([blank] * 3) for name, blank in task.batches.plan(0).blank.items()}
    rows |= {"frames": np.array([37, 20, 50]), "speaker": np.array([2, 0, 1])}
    mode = Mode(real=np.array([True, True, False]))

    terms, seen = jax.jit(lambda weights: (task.loss(network.bind(weights), rows, mode).terms, dict(seen)))(
        toy.some_weights(network)
    )
    assert terms.keys() == {"ctc", "attention", "consistency", "entropy"}
    assert seen["mask"].sum(1).tolist() == [10, 5, 0] * 2
    assert seen["rows"]["speaker"].tolist() == [2, 0, 1] * 2
    assert [layer.shape for layer in seen["layers"]] == [(*seen["mask"].shape, 8)] * 2
    entropies = scipy.special.entr(scipy.special.softmax(seen["logits"], -1)).sum(-1)
    assert terms["entropy"] == pytest.approx((entropies[np.asarray(seen["mask"])].sum(), 30, 0.5), rel=1e-5)


def misspelt_attribute(outputs, rows):
    return Term(outputs.logprobs.sum(), 1)


def misspelt_key(outputs, rows):
    return Term(rows["speker"].sum(), 1)


@pytest.mark.parametrize(("term", "cause"), [(misspelt_attribute, "Did you mean log_probs"), (misspelt_key, "speker")])
def test_a_slip_in_a_term_names_its_line(tmp_path, term, cause):
    config = tiny(tmp_path)
    config.loss.terms = {"mine": use(term)}
    with pytest.raises(Refusal, match=f"{line_of(term, 1)}.*{cause}"):
        trace_loss(task_of(config)[0])


def annotate(example, rng):
    return example | {
        "peak": np.abs(example["samples"]).max(),
        "pair": [1, 2],
        "each_sample": np.ones(len(example["samples"])),
        "each_frame": np.ones((example["frames"], 3)),
        "each_output": np.ones(example["output_frames"], bool),
        "each_label": example["labels"] + 100,
    }


def test_added_arrays_are_padded_as_their_kind_needs_and_change_no_other_draw(tmp_path):
    _, plain = first_rows(task_of(tiny(tmp_path))[0])
    plan, rows = first_rows(task_of(tiny(tmp_path, augment__transforms=[use(annotate)]))[0])
    frames = len(plan.blank["features"])
    assert {name: plan.blank[name].shape for name in rows[0].keys() - plain[0].keys()} == {
        "peak": (),
        "pair": (2,),
        "each_sample": (frames * 160 + 400,),
        "each_frame": (frames, 3),
        "each_output": (frames // 4,),
        "each_label": plan.blank["labels"].shape,
    }
    for row, before in zip(rows, plain, strict=True):
        np.testing.assert_array_equal(row["features"], before["features"])
        np.testing.assert_array_equal(row["each_label"], before["labels"] + 100)
        assert len(row["each_frame"]) == row["frames"] == 1 + len(row["each_sample"]) // 160


def pad(example, rng, seconds):
    return example | {"samples": np.pad(example["samples"], (0, int(seconds * example["sample_rate"])))}


def halve(example, rng):
    return example | {"samples": example["samples"][::2]}


def test_a_transform_may_shorten_a_clip_and_lengthen_it_as_far_as_the_config_says(tmp_path):
    _, plain = first_rows(task_of(tiny(tmp_path))[0])
    _, short = first_rows(task_of(tiny(tmp_path, augment__transforms=[use(halve)]))[0])
    assert [row["frames"] for row in short] == pytest.approx([row["frames"] / 2 for row in plain], abs=1)

    config = tiny(tmp_path, augment__transforms=[use(pad, seconds=0.5)])
    with pytest.raises(Refusal, match=f"{line_of(pad)}: pad made a clip .* config.augment.max_added_seconds"):
        task_of(config)
    config.augment.max_added_seconds = 0.5
    plan, long = first_rows(task_of(config)[0])
    assert [row["frames"] for row in long] == [row["frames"] + 50 for row in plain]
    assert max(row["frames"] for row in long) <= len(plan.blank["features"])


def ragged(example, rng):
    return example | {"some": np.ones(rng.integers(1, 9))}


def sometimes(example, rng):
    return example | {"flag": 1} if rng.random() < 0.5 else example


def rewrite(example, rng):
    return example | {"text": "other words"}


def too_early(example, rng):
    return example | {"features": np.zeros(3)}


@pytest.mark.parametrize(
    ("transform", "cause"),
    [(ragged, "to a fixed size"), (sometimes, "only some"), (rewrite, "changed 'text'"), (too_early, "have already")],
)
def test_a_transform_that_the_rows_cannot_serve_is_refused_at_the_start(tmp_path, transform, cause):
    with pytest.raises(Refusal, match=f"{line_of(transform)}: .*{cause}"):
        task_of(tiny(tmp_path, augment__transforms=[use(transform)]))


def test_a_manifests_fields_reach_the_rows_and_are_part_of_the_examples_identity(tmp_path):
    clips = [
        clip | {"snr": n + 0.5, "room": "cbab"[n], "tags": [7] * n, "stress": [n] * len(clip["text"])}
        for n, clip in enumerate(CLIPS[:4])
    ]
    names = ["speaker", "snr", "room", "tags", "stress"]
    task, config = task_of(tiny(tmp_path, clips, data__extra_fields=names))
    plan, rows = first_rows(task)
    speakers = sorted(clip["speaker"] for clip in clips)
    for item, row in zip(plan.items, rows, strict=True):
        n = [clip["audio_filepath"] for clip in clips].index(item.file)
        assert (row["snr"], row["room"], row["tags_count"]) == (n + 0.5, [2, 1, 0, 1][n], n)
        assert row["tags"].tolist() == [7] * n + [0] * (3 - n)
        assert row["stress"].tolist() == clips[n]["stress"]
        assert speakers[row["speaker"]] == clips[n]["speaker"]
    assert plan.blank["stress"].shape == plan.blank["labels"].shape

    indexes = ExampleIndex(), ExampleIndex()
    SpeechTask(config, indexes[0])
    manifest(tmp_path / "clips.jsonl", [clip | {"snr": -clip["snr"]} for clip in clips])
    SpeechTask(config, indexes[1])
    assert indexes[0].digest != indexes[1].digest

    for fault, cause in [({"snr": None}, "has no 'snr'"), ({"snr": "n/a"}, "has snr='n/a'")]:
        with pytest.raises(Refusal, match=f"clips.jsonl:3 {cause}"):
            task_of(tiny(tmp_path, [*clips[:2], clips[2] | fault], data__extra_fields=names))


def test_decimals_in_quotes_are_not_taken_for_ids(tmp_path):
    clips = [clip | {"snr": "1.5"} for clip in CLIPS[:2]]
    with pytest.raises(Refusal, match=r"clips.jsonl:1 has snr='1.5', which is text"):
        task_of(tiny(tmp_path, clips, data__extra_fields=["snr"]))


def test_speakers_that_are_numbers_keep_them(tmp_path):
    numbers = {clip["audio_filepath"]: number for clip, number in zip(CLIPS, [10, 2, 0], strict=False)}
    clips = [clip | {"speaker": numbers[clip["audio_filepath"]]} for clip in CLIPS[:3]]
    plan, rows = first_rows(task_of(tiny(tmp_path, clips, data__extra_fields=["speaker"]))[0])
    assert {item.file: row["speaker"] for item, row in zip(plan.items, rows, strict=True)} == numbers


def test_a_tables_cells_are_read_as_numbers_where_they_are_numbers(tmp_path):
    lines = [f"{clip['audio_filepath']};{clip['text']};{n},5;[1, {n}]" for n, clip in enumerate(CLIPS[:2])]
    (tmp_path / "clips.csv").write_text("\n".join(["path;text;snr;pair", *lines]))
    config = tiny(tmp_path, data__extra_fields=["snr", "pair"], data__train_manifest=[tmp_path / "clips.csv"])
    _, rows = first_rows(task_of(config)[0])
    assert sorted((float(row["snr"]), row["pair"].tolist()) for row in rows) == [(0.5, [1, 0]), (1.5, [1, 1])]


class Transposed(asr.Encoder):
    def __init__(self, *, bins, symbols, rngs):
        self.output = Dense(bins, symbols, rngs=rngs)

    def __call__(self, features, frames, mode):
        return jnp.swapaxes(self.output(features), 1, 2)


class Words(asr.Tokenizer):
    def __init__(self):
        pass

    def split(self, text):
        return text.split()


def test_a_wrong_model_and_a_tokeniser_that_loses_the_spaces_name_their_lines(tmp_path):
    with pytest.raises(Refusal, match=rf"{line_of(Transposed)}: Transposed returned .* as its logits"):
        task_of(tiny(tmp_path, model__name=use(Transposed)))
    with pytest.raises(Refusal, match=f"{line_of(Words)}: Words turns .* define `spell"):
        task_of(tiny(tmp_path, tokens__kind=use(Words)))


class RoundsDown(asr.Encoder):
    subsampling = 2

    def __init__(self, *, bins, symbols, rngs):
        self.output = Dense(bins, symbols, rngs=rngs)

    def lower(self, features, frames, mode):
        x = features[:, ::2]
        return x, asr.within(frames // 2, x.shape[1])

    def upper(self, x, mask, mode):
        return x


def test_a_mask_that_rounds_down_is_refused(tmp_path):
    with pytest.raises(Refusal, match=f"{line_of(RoundsDown)}: RoundsDown returned a mask"):
        task_of(tiny(tmp_path, model__name=use(RoundsDown)))


def test_a_users_term_can_replace_ctc(tmp_path):
    with pytest.raises(Refusal, match="nothing replaces it"):
        task_of(tiny(tmp_path, loss__ctc=0.0))
    config = tiny(tmp_path, loss__ctc=0.0)
    config.loss.terms = {"frames": use(lambda outputs, rows: Term(outputs.mask.sum(), 1), weight=0.5)}
    task, _ = task_of(config)
    weights = {}

    def loss(model, rows, mode):
        weights.update({name: term.weight for name, term in SpeechTask.loss(task, model, rows, mode).terms.items()})

    task.loss = loss
    trace_loss(task)
    assert weights == {"ctc": 0, "frames": 0.5}


PIECES = """
import asr
from common.layers import Dense


class Mixer(asr.Encoder):
    def __init__(self, *, bins, symbols, width, rngs):
        self.subsampling = 2
        self.width = width
        self.first = Dense(bins, width, rngs=rngs)
        self.output = Dense(width, symbols, rngs=rngs)

    def lower(self, features, frames, mode):
        return self.first(features[:, ::2]), asr.within(frames, features.shape[1])[:, ::2]

    def upper(self, x, mask, mode):
        return x


class CommonWords(asr.Tokenizer):
    def __init__(self, least):
        self.least = least

    def learn(self, texts, size):
        words = " ".join(texts).split()
        return sorted({word for word in words if words.count(word) >= self.least})

    def split(self, text):
        return [token for word in text.split() for token in [*([word] if word in self.state else word), " "]]
"""

RECIPE = """
from common import Term, use
from configs import ds2
from my_pieces import CommonWords, Mixer


def mark(example, rng):
    return example | {"three": 3.0}


def marked(outputs, rows):
    return Term(rows["three"].sum(where=outputs.real), outputs.real.sum())


def get_config():
    config = ds2.get_config()
    config.update(total_step=2, batch_size=4, log_every=1, devices=(0,))
    config.data.update(train_manifest=["clips.jsonl"], dev_manifest=["clips.jsonl"], buckets=1)
    config.loader.workers = 1
    config.model.name = use(Mixer, width=6)
    config.tokens.kind = use(CommonWords, least=2)
    config.loss.terms = {"marked": use(marked)}
    config.augment.transforms = [use(mark)]
    return config


if __name__ == "__main__":
    import asr

    config = get_config()
    config.workdir = "run"
    print(repr(asr.fit(config).model.transcribe("one.opus")))
"""


def test_a_scripts_own_pieces_run_in_workers_and_its_model_opens_elsewhere(keel, tmp_path, monkeypatch):
    (tmp_path / "my_pieces.py").write_text(PIECES)
    (tmp_path / "mine.py").write_text(RECIPE)
    (tmp_path / "one.opus").symlink_to(CLIPS[0]["audio_filepath"])
    manifest(tmp_path / "clips.jsonl", CLIPS[:4])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert toy.metrics_lines(tmp_path / "run", "train")[0]["loss_marked"] == 3
    assert json.loads((tmp_path / "run/config.json").read_text())["model"].keys() == {"name"}

    # Opening it needs neither the term nor the transform.
    (tmp_path / "mine.py").rename(tmp_path / "recipe.py")
    keel(export, f"--model={tmp_path / 'run'}", f"--output_dir={tmp_path / 'out'}")
    assert ".py:mark" not in (tmp_path / "out/config.json").read_text()
    assert ".py:mark" in (tmp_path / "run/config.json").read_text()
    model = asr.load(tmp_path / "out")
    assert repr(model.transcribe(tmp_path / "one.opus")) == ran.stdout.splitlines()[-1]
    assert "the" in model.vocabulary.symbols

    # As a recipe, it fine-tunes that export, and a flag reaches its term.
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--config=recipe.py", "--init_from_pretrained_model=out", "--config.loss.terms.marked.weight=0.25"
    assert "vocabulary differs" not in keel(train, *flags, "--workdir=tuned").err
    first = toy.metrics_lines(tmp_path / "tuned", "train")[0]
    assert first["loss"] == pytest.approx(first["loss_ctc"] + 0.25 * 3)
