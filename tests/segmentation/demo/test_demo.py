import numpy as np

from configs import deeplab
from segmentation import demo
from segmentation.data.splits import load_data


def test_the_demo_reads_as_cityscapes_with_void_and_ten_classes(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEL_CACHE", str(tmp_path))
    monkeypatch.setattr(demo, "SPLITS", {"train": 16, "val": 8})
    config = deeplab.get_config()
    config.data.path = str(folder := demo.make_demo())
    data = load_data(config.data)

    assert (len(data.train), len(data.dev), len(data.labels.names)) == (16, 8, 19)
    assert [finding.kind for finding in data.findings.warnings] == ["absent classes"]
    for split in data.train, data.dev:
        values = np.unique([data.read(sample)[1] for sample in split])
        assert values.tolist() == [0, 1, 2, 4, 7, 8, 9, 10, 11, 13, 255]

    monkeypatch.delattr(demo, "draw_scene")  # A second call must not draw.
    assert demo.make_demo() == folder
    assert list(folder.parent.iterdir()) == [folder]


def test_scenes_follow_their_seed():
    first, again, other = (demo.draw_scene(np.random.default_rng(seed)) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert (first[1] != other[1]).mean() > 0.2
