"""The report: as a browser shows it, when drawing fails, and for several runs. Also Weights & Biases, offline."""

import base64
import html.parser
import io
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image

from asr import train
from common import Gallery, Task, report, tag
from common.compat.old_tasks import adapted
from common.reporting.charts import chart
from common.reporting.gallery import Worst
from common.reporting.markup import document
from segmentation.datasets import Sample
from segmentation.images.labels import Labels
from segmentation.metrics.gallery import SceneGallery
from segmentation.metrics.iou import confusion_matrix
from tests.asr.test_commands import CLIPS, TINY, manifest
from tests.toy import metrics_lines

HOSTILE = '<img src=x onerror="alert(1)"><script>&amp;'
# It runs in a page of the test's own, around the report, whose policy allows no script.
PROBE = """<iframe src="report.html" width=1200 onload="
const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
const done = () => console.log('FOUND' + JSON.stringify({
  text: page.body.innerText, headings: all('h2').map(h => h.innerText), scripts: all('script, [onerror]').length,
  images: all('img').map(i => i.naturalWidth), sounds: all('audio').map(a => a.duration),
  curves: all('polyline').map(l => l.getBBox().width),
  fetched: this.contentWindow.performance.getEntriesByType('resource').length,
  overflow: page.documentElement.scrollWidth > 1200}) + 'FOUND');
Promise.all(all('audio').map(a => a.readyState || new Promise(go => a.onloadedmetadata = a.onerror = go))).then(done)
"></iframe>"""


@pytest.fixture
def browse(tmp_path):
    if not (browser := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")

    def look(page):
        (folder := tmp_path / "browser").mkdir()
        (folder / "report.html").write_bytes(page)
        (folder / "probe.html").write_text(PROBE)
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["--allow-file-access-from-files", "--enable-logging=stderr", f"--user-data-dir={folder / 'profile'}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = ["timeout", "120", browser, *flags, (folder / "probe.html").as_uri()]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
            found = next((line.split("FOUND")[1] for line in process.stderr if "FOUND{" in line), None)
            process.terminate()
        assert found, "the page did not load"
        return json.loads(found)

    return look


def text_of(page):
    parser, parts = html.parser.HTMLParser(), []
    parser.handle_data = parts.append
    parser.feed(page)
    return " ".join(parts)


def test_a_speech_runs_page_in_chromium(keel, browse, tmp_path):
    odd = shutil.copy(CLIPS[0]["audio_filepath"], tmp_path / f"{HOSTILE}.opus")
    dev = manifest(tmp_path / "dev.jsonl", [{"audio_filepath": str(odd), "text": f"a {HOSTILE}"}, CLIPS[1]])
    seen = manifest(tmp_path / "train.jsonl", [*CLIPS[2:12], {"audio_filepath": "<b>gone.wav", "text": "x"}])
    flags = "--total_step=4", "--config.log_every=1", "--config.text.strip_punctuation=False", "--devices=0"
    ran = keel(
        train, f"--train_manifest={seen}", f"--dev_manifest={dev}", f"--workdir={tmp_path / 'run'}", *flags, *TINY
    )
    page = tmp_path / "run/report.html"
    assert str(page) in ran.out
    found = browse(page.read_bytes())
    assert (
        found["headings"][0] == "Outcome"
        and f"WER {metrics_lines(tmp_path / 'run', 'eval')[0]['wer']:.2%}" in found["text"]
    )
    for text in (
        f"{HOSTILE}.opus",
        'onerror="alert(1)"><script>&amp;',
        "<b>gone.wav",
        "is missing",
        "Memory plan",
        "1 CPU",
    ):
        assert text in found["text"]
    assert not (found["scripts"] or found["fetched"] or found["overflow"])
    assert len(found["images"]) == 2 and all(found["images"]) and sum(width > 100 for width in found["curves"]) >= 5
    seconds = sorted(soundfile.info(clip["audio_filepath"]).duration for clip in CLIPS[:2])
    assert sorted(found["sounds"]) == pytest.approx(seconds, abs=0.02)


def test_the_worst_scenes_their_errors_and_the_matrix(browse):
    labels = Labels((HOSTILE, "road", "never"))
    worst, total, truth = Worst(SceneGallery(labels)), 0, np.repeat([[0, 1, 1, 255]], 10, 0)
    for wrong in 3, 0, 7, 1, 9, 2, 5:
        row = {"image": np.zeros((12, 8, 3), np.uint8), "inside": np.pad(truth >= 0, [(0, 2), (0, 4)])}
        row["mask"] = np.pad(truth, [(0, 2), (0, 4)], constant_values=255)
        classes = np.where(row["mask"] == 255, 0, row["mask"])
        classes[:wrong, 0] = 1
        total += (confusion := confusion_matrix(row["mask"], classes, 3))
        worst.see(Sample(f"{wrong}.png", ""), row, {"classes": classes}, {"confusion": confusion})
    worst.totals = {"confusion": total}
    found = browse(page := document("scenes", worst.sections("")))
    assert re.findall(r"(\d)\.png", found["text"]) == list("97532") and found["images"] == [4] * 20
    assert found["text"].count(HOSTILE) == 3 and not found["scripts"]
    assert all(
        text in found["text"] for text in ("error: 30.0%", f"{43 / 70:.1%}", f"{140 / 167:.1%}", "absent", "61\t39")
    )
    error = np.array(Image.open(io.BytesIO(base64.b64decode(re.findall(rb'png;base64,([^"]*)', page)[2]))))
    assert error[..., 0].astype(bool).sum(0).tolist() == [9, 0, 0, 0]


@pytest.mark.parametrize(
    ("base", "drawn", "shown"),
    [
        (Task, "<b>x</b>", "&lt;b&gt;x&lt;/b&gt;"),
        (Task, tag("b", "<i>"), "<b>&lt;i&gt;</b>"),
        (object, "<b>x</b>", "<b>x</b>"),
    ],
    ids=["text", "markup", "a released task"],
)
def test_what_a_gallery_draws_is_text_unless_it_is_markup(base, drawn, shown):
    class Examples(Gallery):
        title = "Examples"

        def badness(self, sums):
            return 1

        def draw(self, item, row, output):
            return drawn

    class Own(base):
        gallery = Examples()

    worst = Worst(adapted(Own()).gallery)
    worst.see(SimpleNamespace(file="one"), {}, {}, {})
    assert worst.sections("")[-1].endswith(f"</p>{shown}</section>")


def test_each_evaluation_refreshes_it_and_a_failure_to_draw_stops_nothing(toy_train, tmp_path, monkeypatch):
    seen = []

    def fail(run, outcome, *_):
        seen.append((run.step, outcome[1]))
        raise ValueError("no ink")

    with monkeypatch.context() as patch:
        patch.setattr("common.reporting.reporter.run_page", fail)
        assert "report.html could not be drawn, which doesn't affect training: no ink" in toy_train().err
    assert [step for step, _ in seen] == [4, 8, 12] and "at 8 of 12" in seen[1][1] and "has finished" in seen[2][1]
    (tmp_path / "blocked/report.html").mkdir(parents=True)
    assert "could not be drawn" in toy_train(name="blocked").err


def test_runs_are_compared_by_their_best_and_the_fields_that_differ(keel, toy_train, tmp_path):
    toy_train(name="<one>")
    toy_train("--config.keep_checkpoints=2", "--max_minutes=1e-9", name="two", status=75)
    with (tmp_path / "two/metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "spl')
    runs, output = (tmp_path / "<one>", tmp_path / "two"), tmp_path / "both.html"
    data = keel(report, *runs, f"--output={output}", "--json").json
    assert data["differences"] == {"keep_checkpoints": [3, 2], "max_minutes": [0, 1e-9]}
    assert data["runs"][0]["best"] == metrics_lines(runs[0], "eval")[-1] and data["runs"][1]["best"] == {}
    assert "<one>" in text_of(output.read_text()) and "keep_checkpoints" in text_of(output.read_text())
    assert "no such folder" in keel(report, tmp_path / "three", status=2).err
    assert "overwrite" in keel(report, runs[0], f"--output={runs[0] / 'report.html'}", status=2).err


@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [1e-9, 1e9], [-3.0, 2.0], list(range(1, 5000))])
def test_any_curve_stays_inside_its_chart(values):
    svg = chart("title", {"curve": list(enumerate(values, 1))}, logarithmic=True)
    points = np.array([point.split(",") for point in re.search('points="([^"]*)"', svg)[1].split()], float)
    assert len(points) == min(len(values), 400) and ((points >= 0) & (points <= [360, 170])).all()
    assert (points[0, 1] > points[-1, 1]) == (values[0] < values[-1])


def test_wandb_gets_the_log_of_both_jobs_under_one_id(toy_train, tmp_path, monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    toy_train("--wandb_project=keel-test", "--max_minutes=1e-9", status=75)
    assert toy_train("--wandb_project=keel-test", "--json").json["finished"]
    wandb.teardown()
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/run-*.wandb"))
    assert {file.stem for file in files} == {f"run-{(tmp_path / 'run/wandb_id.txt').read_text()}"}
    logged = b"".join(file.read_bytes() for file in files)
    last = metrics_lines(tmp_path / "run", "eval")[-1]["error"]
    assert all(text.encode() in logged for text in ("keel-test", "train/loss_square", "eval/dev/error", repr(last)))
