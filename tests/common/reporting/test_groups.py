"""Runs that differ only by seed are grouped, with NumPy's mean and standard deviation."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import common
from common import Refusal, Stopped, report, use
from common.reporting.charts import chart
from common.runs import averaging
from common.runs.checkpoint import Checkpoints
from configs import base
from examples.own_task import Sine
from tests.common.reporting.test_report import HOSTILE, text_of
from tests.toy import metrics_lines


def fit(workdir, task=Sine, **fields):
    config = base.get_config()
    config.update(workdir=str(workdir), total_step=8, learning_rate=0.02, log_every=4, eval_every=4, devices=(0,))
    config.update(fields)
    return common.fit(config, task)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    return [fit(folder / str(seed), seed=seed) for seed in range(3)]


@pytest.fixture
def variant(seeds, tmp_path):
    """Copies the run of a seed, with other values in its config.json and model.json."""

    def make(name, seed=0, model=(), **fields):
        folder = shutil.copytree(seeds[seed].workdir, tmp_path / name)
        for file, changes in ("config.json", fields), ("model.json", dict(model)):
            stored = json.loads((folder / file).read_text())
            for field, value in changes.items():
                stored[field] = stored.get(field, {}) | value if isinstance(value, dict) else value
            (folder / file).write_text(json.dumps(stored))
        return folder

    return make


@pytest.fixture
def compare(tmp_path):
    return lambda *runs: common.compare(runs, tmp_path / "comparison.html")


def louder(example, rng, gain):
    return example


def softer(example, rng, gain):
    return example


def test_the_mean_and_spread_are_numpys_in_the_json_the_text_and_the_page(keel, seeds, variant, tmp_path):
    errors = [run.metrics["error"] for run in seeds]
    mean, std = np.mean(errors), np.std(errors, ddof=1)
    arguments = *(run.workdir for run in seeds), variant("fast", learning_rate=0.5), f"--output={tmp_path / 'a.html'}"
    slow, fast = keel(report, *arguments, "--json").json["groups"]
    assert std > 0 and slow["metrics"]["error"] == pytest.approx({"mean": mean, "std": std, "n": 3})
    assert (slow["settings"], slow["seeds"]) == ({"learning_rate": 0.02}, [0, 1, 2])
    assert fast["label"] == "learning_rate=0.5" and fast["metrics"]["error"] == {"mean": errors[0], "std": None, "n": 1}

    page = (tmp_path / "a.html").read_text()
    for text in keel(report, *arguments).out, text_of(page):
        assert re.search(rf"0\.02\s+3\s+0, 1, 2\s+{mean:.4g} ± {std:.4g}\s+0\.5\s+1\s+0\s+{errors[0]:.4g}\s", text)
    logs = [metrics_lines(Path(run.workdir), "eval") for run in seeds]
    curves = np.array([[(line["step"], line["error"]) for line in log] for log in logs])
    assert chart("error", {"learning_rate=0.02": curves.mean(0), str(tmp_path / "fast"): curves[0]}) in page


def test_hardware_logging_and_records_make_no_other_group(seeds, variant, compare):
    elsewhere = dict(devices=[0, 1], platform="gpu", batch_devices=2, log_every=1, loader={"workers": 3})
    other = variant("other", 1, versions={"jax": "0.1"}, git={"commit": "abc"}, num_epoch=2, **elsewhere)
    comparison = compare(seeds[0], other, f"{other}/", other / ".." / "other")
    (group,) = comparison.groups
    assert (group.seeds, group.settings) == ([0, 1], {})
    assert {"versions.jax", "git.commit", "platform"} < comparison.to_json()["differences"].keys()
    assert "seed is repeated" not in str(comparison)
    assert "seed is repeated" in str(compare(seeds[1], other))


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        (dict(model={"total_steps": 4}), "steps"),
        (dict(model={"examples": "abc"}), "data.(examples)"),
        (dict(average={"best": 2}), "average.best"),
        (dict(own_field=1), "own_field"),
    ],
)
def test_whatever_changes_the_results_makes_another_group(seeds, variant, compare, changes, setting):
    groups = compare(seeds[1], variant("other", **changes)).groups
    assert [list(group.settings) for group in groups] == [[setting]] * 2


def test_pieces_are_told_apart_by_name_arguments_and_source(variant, compare):
    def run(name, *records, seed=0):
        return variant(name, seed, augment={"transforms": records})

    record = use(louder, gain=2).to_json()
    first = run("first", record)
    moved = run("moved", record | {"use": "/elsewhere/pieces.py:louder"}, seed=1)
    others = run("three", use(louder, gain=3).to_json()), run("soft", use(softer, gain=HOSTILE).to_json()), run("none")
    comparison = compare(first, moved, *others)
    assert [group.label for group in comparison.groups] == [
        'augment.transforms.0="louder", augment.transforms.0.gain=2',
        'augment.transforms.0="louder", augment.transforms.0.gain=3',
        f'augment.transforms.0="softer", augment.transforms.0.gain={json.dumps(HOSTILE)}',
        "without augment.transforms.0",
    ]
    page = comparison.output.read_text()
    assert json.dumps(HOSTILE) in text_of(page) and "<script" not in page and "pieces.py" not in page

    edited = compare(first, run("edited", record | {"sha256": "f" * 64}))
    hashes = record["sha256"][:12], "f" * 12
    assert [group.settings for group in edited.groups] == [{"augment.transforms.0.(source)": one} for one in hashes]


def test_an_unfinished_run_is_named_and_left_out(seeds, variant, compare, tmp_path):
    with pytest.raises(Stopped):
        fit(tmp_path / "stopped", seed=1, max_minutes=1e-9)
    unsaved = variant("unsaved", 2)  # Its log is whole.
    shutil.rmtree(unsaved / "checkpoints/8")
    comparison = compare(seeds[0], tmp_path / "stopped", unsaved)
    (group,) = comparison.groups
    assert group.metrics["error"] == (seeds[0].metrics["error"], None, 1)
    assert group.to_json()["unfinished"] == [str(tmp_path / "stopped"), str(unsaved)]
    for text in str(comparison), text_of(comparison.output.read_text()):
        assert f"has not finished: {unsaved}" in text
    assert compare(tmp_path / "stopped", unsaved).groups[0].metrics == {}


def test_a_metric_that_one_run_lacks_shows_its_own_count(seeds, variant, compare):
    record = variant("nan", 2) / f"checkpoints/{seeds[2].best_step}/checkpoint.json"
    stored = json.loads(record.read_text())
    stored["notes"]["metrics"]["error"] = float("nan")
    record.write_text(json.dumps(stored))
    comparison = compare(*seeds[:2], record.parents[2])
    assert comparison.groups[0].metrics["error"].n == 2 and "(n = 2)" in str(comparison)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_score_is_that_of_averaged_checkpoints_only_where_they_are_the_model(seeds, variant, compare, factor):
    folder = variant("averaged", average={"best": 2})
    error = factor * seeds[0].metrics["error"]
    averaging.write_record(folder, Checkpoints(folder).scored(), {"score": -error, "metrics": {"error": error}})
    assert compare(folder).groups[0].metrics["error"].mean == min(error, seeds[0].metrics["error"])


def test_a_damaged_config_is_refused_by_name(variant, compare):
    with pytest.raises(Refusal, match=r"config\.json.*average\.best"):
        compare(variant("damaged", average={"best": "two"}))


def test_a_task_with_no_scorer_is_compared_by_its_last_loss(compare, tmp_path):
    class Unscored(Sine):
        scorer = None

    comparison = compare(*(fit(tmp_path / str(seed), Unscored, seed=seed) for seed in range(2)))
    losses = [metrics_lines(tmp_path / str(seed), "train")[-1]["loss"] for seed in range(2)]
    assert f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.4g}" in str(comparison)
    assert list(comparison.groups[0].metrics) == ["train_loss"]


@pytest.mark.parametrize(
    ("runs", "output", "message"), [([], "a.html", "no runs"), ("run", "a.html", "a list"), (["run"], "a", "web page")]
)
def test_a_wrong_call_is_refused(tmp_path, runs, output, message):
    with pytest.raises(Refusal, match=message):
        common.compare(runs, tmp_path / output)


def test_seeds_whose_epochs_differ_in_steps_are_one_group_and_other_tasks_are_not(variant, compare):
    by_epochs = [variant(f"e{n}", n, {"total_steps": 8 + n}, total_step=0, num_epoch=1) for n in range(2)]
    assert len(compare(*by_epochs).groups) == 1
    assert len(compare(variant("a"), variant("b", 1, {"task_class": "Other 0"})).groups) == 2
