"""configs/auto.py: its measurements, its rules, and what overrides them."""

import dataclasses
import json
import logging
from pathlib import Path

import numpy as np
import pytest

from benchmarks import auto as benchmark
from common.cli import command
from common.config.editing import undecided
from common.config.recipes import from_program
from common.data.examples import ExampleIndex
from common.io import hub
from common.io.errors import Refusal
from configs import auto, dinov2_camvid
from segmentation import auto as choosing
from segmentation import task, train
from segmentation.auto import fingerprint, rules
from segmentation.auto.fingerprint import Fingerprint
from segmentation.auto.machine import Machine
from segmentation.auto.rules import GIB
from tests.segmentation.files import geotiff, photo, stripes, write

TWO_CORES = Machine("CPU", 1, 16 * GIB, cores=2)
STREETS = Fingerprint(
    300, 50, 400, 500, {"road": 0.6, "car": 0.39, "pole": 0.01}, {"road": 80.0, "car": 25.0, "pole": 3.0}
)
DINOV2_FILE = {"model_type": "dinov2", "hidden_size": 384, "patch_size": 14, "num_hidden_layers": 12}
DINOV2_FILE |= {"num_attention_heads": 6, "mlp_ratio": 4, "image_size": 518, "layer_norm_eps": 1e-6}


@pytest.fixture
def offline(monkeypatch):
    """Two cores, and a hub that has only what describes the weights."""
    monkeypatch.setattr(choosing.machine, "_this_machine", lambda config: TWO_CORES)
    monkeypatch.setattr(hub, "read_settings", lambda source, file: DINOV2_FILE if "dinov2" in source else {})


@pytest.fixture
def chosen(offline, tmp_path):
    def choose(data, *flags):
        command._parse(
            train.FLAGS, ["--config=configs/auto.py", f"--dataset_path={data}", f"--workdir={tmp_path / 'run'}", *flags]
        )
        return train.configure()

    return choose


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for number in range(20):
        write(folder / f"images/{number}.png", np.full((600, 800, 3), number, np.uint8))
        write(folder / f"masks/{number}.png", stripes(8, (600, 800)))
    return folder


def completed(config):
    config, given = from_program(config, "segmentation")
    task.configure(config, given)
    return config


def test_thickness_is_a_lines_width_and_grows_with_any_enlargement():
    def thickness(mask):
        return 2 * (mask == 1).sum() / fingerprint.outlines(mask, 2)[1]

    line = np.zeros((50, 60), np.uint8)
    line[:, 20:23] = 1
    assert thickness(line) == 3
    assert fingerprint.outlines(np.dstack([line, 0 * line]), 2).tolist() == [100, 0]
    blob = (np.hypot(*np.mgrid[-25:25, -30:30]) < 14).astype(np.uint8)
    for smooth in False, True:
        assert thickness(benchmark.enlarged_mask(blob, smooth)) == pytest.approx(4 * thickness(blob), rel=0.03)


def test_enlarged_images_are_shrunk_back_unless_their_objects_are_thin():
    def scale(**changes):
        return rules.resolution(dataclasses.replace(STREETS, **changes), TWO_CORES).values["resolution.scale"]

    thick = {name: 4 * thickness for name, thickness in STREETS.thicknesses.items()}
    assert scale() == 1
    assert scale(height=1600, width=2000, thicknesses=thick) == 1 / 4
    assert scale(height=1600, width=2000, thicknesses=thick | {"pole": 4.0}) == 1 / 2
    assert scale(height=1600, width=2000, thicknesses=thick | {"pole": 2.0}) == 1
    assert scale(thicknesses={"road": 80.0, "car": 1.0, "pole": 1.0}) == 2
    assert scale(thicknesses={"road": 80.0, "car": 1.0, "pole": 1.0}, largest=(9000, 9000)) == 1
    assert scale(height=4000, width=4000, thicknesses={"road": 80.0, "car": 1.0, "pole": 1.0}) == 1


def test_photographs_of_mixed_sizes_get_a_longest_side():
    data = dataclasses.replace(STREETS, height=1600, width=2000, thicknesses={}, has_mixed_sizes=True)
    assert rules.resolution(data, TWO_CORES).values == {"resolution.scale": 1.0, "resolution.max_side": 500}


def test_large_photographs_among_small_ones_are_shrunk_unless_their_objects_are_thin():
    def max_side(**changes):
        data = dataclasses.replace(STREETS, height=256, width=256, has_mixed_sizes=True, **changes)
        return rules.resolution(data, TWO_CORES).values["resolution.max_side"]

    assert max_side(largest=(3000, 4000)) == 512
    assert max_side(largest=(300, 400)) == 0
    assert max_side(largest=(3000, 4000), thicknesses=STREETS.thicknesses | {"pole": 0.25}) == 2048


def test_scribbles_survive_shrinking_and_every_crop_has_some(chosen, tmp_path):
    mask = np.full((1200, 1200), 255, np.uint8)
    mask[101:103] = 0  # Shrunk by 3, as its size alone would have it, the pixels' centres are in rows 100 and 103.
    mask[1001:1003] = 1
    write(tmp_path / "data/images/0.png", np.zeros_like(mask))
    write(tmp_path / "data/masks/0.png", mask)
    config = chosen(tmp_path / "data")
    assert config.resolution.scale == 1 / 2
    batches = task.SegmentationTask(config, ExampleIndex()).batches
    rng = np.random.default_rng(0)
    crops = [batches.load(item, rng)["mask"] for step in range(8) for item in batches.plan(step).items]
    assert {tuple(np.unique(crop)) for crop in crops} == {(0, 255), (1, 255)}


def test_classes_of_the_left_and_the_right_are_not_mirrored():
    lungs = dataclasses.replace(STREETS, shares={"background": 0.6, "LeftLung": 0.2, "lung_right": 0.2})
    assert rules.mirroring(lungs).values == {"augment.flip": False}
    assert rules.mirroring(STREETS).values == {"augment.flip": True}


def test_on_camvid_it_arrives_at_the_hand_set_recipe(chosen, real_data):
    ours, theirs = chosen(real_data / "camvid"), dinov2_camvid.get_config("subpixel")
    for name in {*auto.CHOSEN, "schedule", "optimizer", "augment", "average", "slow"} - {"num_epoch", "min_step"}:
        assert ours[name] == theirs[name], name


def test_thin_lines_are_not_shrunk_and_are_sought(chosen, tmp_path):
    for number in range(3):
        image, mask = benchmark.draw_lines(np.random.default_rng(number), 640)
        assert mask.mean() == pytest.approx(0.01, rel=0.15)
        write(tmp_path / f"data/images/{number}.png", image)
        write(tmp_path / f"data/masks/{number}.png", mask)
    config = chosen(tmp_path / "data")
    assert config.resolution.scale >= 1 and config.augment.rare and config.loss.balance and config.model.detail
    assert config.data.dev_fraction == 1 / 3 and config.batch_size == 2
    assert not chosen(tmp_path / "data", "--config.model.name=subpixel").model.detail


def test_the_machine_and_its_memory_decide_the_sizes(chosen, scenes):
    here, gpu = chosen(scenes), chosen(scenes, "--target=h100")
    small = chosen(scenes, "--target=h100", "--memory_limit=600MiB")
    assert (here.init_from_pretrained_model, gpu.init_from_pretrained_model, small.model.backbone) == (
        "facebook/dinov2-small",
        "facebook/dinov2-base",
        "resnet18",
    )
    assert here.resolution.scale < gpu.resolution.scale and here.augment.crop_size < gpu.augment.crop_size
    assert here.total_step < gpu.total_step and here.freeze and not gpu.freeze
    assert small.batch_size * small.augment.crop_size**2 < gpu.batch_size * gpu.augment.crop_size**2 / 10


def test_a_flag_wins_and_later_choices_follow_it(chosen, scenes, caplog):
    usual = chosen(scenes)
    with caplog.at_level(logging.INFO, "keel"):
        config = chosen(scenes, "--train_crop_size=96", "--config.model.backbone=resnet50", "--num_epoch=3")
    assert (config.augment.crop_size, config.total_step, config.num_epoch) == (96, 0, 3)
    assert config.init_from_pretrained_model == "timm/resnet50.a1_in1k"
    assert config.model.name == "deeplabv3plus" and not config.freeze and config.batch_size > usual.batch_size
    assert "Crop: You set augment.crop_size=96." in caplog.text
    assert "resolution.scale=0.5 resolution.max_side=0. Images are 800 x 600" in caplog.text


@pytest.mark.parametrize(
    ("field", "head"),
    [
        ("detail=0", ("subpixel", 0)),
        ("detail=8", ("unet", 8)),
        ("output_stride=16", ("unet", 24)),
        ("name=mlp", ("mlp", 24)),
    ],
)
def test_the_head_suits_those_of_its_fields_that_the_user_set(chosen, scenes, field, head):
    model = chosen(scenes, f"--config.model.{field}").model
    assert (model.name, model.detail) == head


def test_an_assignment_wins_even_if_it_changes_nothing(offline, scenes, tmp_path):
    config = auto.get_config()
    config.workdir = str(tmp_path)
    config.data.path = str(scenes)
    assert completed(config).resolution.scale == 0.5 and sorted(undecided(config)) == sorted(auto.CHOSEN)
    config.resolution.scale = config.resolution.scale
    config.init_from_pretrained_model = ""
    config.loss.class_weights = (1.0,) * 8
    config = completed(config)
    assert (config.resolution.scale, config.model.backbone, config.learning_rate) == (1, "resnet18", 2e-3)


def test_other_bands_train_the_stem(chosen, tmp_path):
    for number in range(4):
        geotiff(tmp_path / f"data/images/{number}.tif", np.dstack([photo(number)] * 2).astype(np.uint16))
        write(tmp_path / f"data/masks/{number}.png", stripes(2))
    config = chosen(tmp_path / "data")
    assert config.freeze and "backbone.embedding" not in config.freeze
    assert (config.augment.crop_size, config.augment.crop_width, config.inference.window) == (24, 32, ())


def test_with_no_network_it_says_how_to_go_on(chosen, scenes, monkeypatch):
    def unreachable(source, file):
        raise Refusal(f"{source} could not be fetched.")

    monkeypatch.setattr(hub, "read_settings", unreachable)
    monkeypatch.setattr(hub, "has_cached_weights", lambda source: False)
    with pytest.raises(Refusal, match=r"(?s)could not be fetched.*--init_from_pretrained_model=''"):
        chosen(scenes)
    assert chosen(scenes, "--init_from_pretrained_model=").model.backbone == "resnet18"


def test_a_run_stores_its_choices_and_keeps_them_on_another_machine(overlapping_run, class_folders, monkeypatch):
    stored = json.loads(Path(overlapping_run.workdir, "config.json").read_text())
    assert stored["data"]["multi_label"] and stored["data"]["dev_fraction"] == 0.2
    assert stored["augment"]["crop_size"] == 32 and overlapping_run.metrics["images"] == 3
    monkeypatch.setattr(choosing.machine, "_this_machine", lambda config: Machine("H100", 8, 80 * GIB))
    config = auto.get_config()
    config.update(workdir=overlapping_run.workdir, total_step=99)
    config.data.path = str(class_folders)
    config = completed(config)
    assert (config.total_step, config.batch_size, config.model.backbone) == (99, 4, "tiny")
    assert (config.resolution.scale, config.augment.crop_size, config.data.multi_label) == (0.5, 32, True)


def test_starting_from_a_keel_model_takes_its_network(offline, overlapping_run, class_folders, tmp_path):
    config = auto.get_config()
    config.update(workdir=str(tmp_path), init_from_pretrained_model=overlapping_run.workdir)
    config.data.path = str(class_folders)
    assert completed(config).model.to_dict() == overlapping_run.model.config.model.to_dict()
