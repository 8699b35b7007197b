import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr import train
from common.config.declarations import PACKAGED
from common.config.editing import set_field
from common.config.recipes import load_recipe
from common.config.values import fields, from_json
from common.io.errors import Refusal


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("learning_rate", "1", 1.0),
        ("total_step", "1e3", 1000),
        ("data.sortagrad", "False", False),
        ("workdir", "007", "007"),
        ("augment.speeds", "1", (1.0,)),
        ("augment.speeds", "[0.9, 1]", (0.9, 1.0)),
        ("model.conv_kernels", "(3,5),(7,9)", ((3, 5), (7, 9))),
        ("data.train_manifest", "a b.jsonl,c/d.csv", ("a b.jsonl", "c/d.csv")),
        ("data.train_manifest", "", ()),
    ],
)
def test_text_is_read_as_the_fields_type(name, text, value):
    config = load_recipe("configs/ds2.py")
    set_field(config, name, text)
    assert repr(dict(fields(config))[name]) == repr(value)


@given(
    st.sampled_from(["seed", "learning_rate", "data.sortagrad", "model.conv_strides"]),
    st.text("0.1e-,()[]'aT "),
)
def test_any_text_is_set_with_the_right_type_or_refused(name, text):
    config = load_recipe("configs/ds2.py")
    before = dict(fields(config))[name]
    try:
        set_field(config, name, text)
    except Refusal as refusal:
        assert name in str(refusal)
    assert type(dict(fields(config))[name]) is type(before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.model.rnn_layer=2", "Did you mean config.model.rnn_layers?"),
        ("--config.dropout=0", "Did you mean config.model.dropout?"),
        ("--config.modle.cell=lstm", "Did you mean config.model.cell?"),
        ("--batchsize=2", "Did you mean --batch_size?"),
        ("--batch_size=many", "config.batch_size takes a whole number, not 'many'"),
        ("--batch_size=0", "config.batch_size must be above 0"),
        ("--learning_rate=nan", "config.learning_rate takes a number"),
        ("--total_step=0", "the run has no length"),
        ("--seed=1 --config.seed=2", "Give only one"),
        ("--config=configs/ds3.py", "Did you mean configs/ds2.py?"),
        ("--config=configs/ds2.py:larg", "Did you mean large?"),
        ("--config=configs/deeplab.py", "a recipe for segmentation, not asr"),
        ("--config.model.conv_kernels=(4,4),(3,3)", "odd sizes"),
        ("--config.model.cell=gur", "Did you mean gru?"),
        ("--platform=cuda", "Choose from: auto, cpu, gpu, tpu"),
        ("--train_weights=1,2", "2 weights for 1 training set"),
        ("--workdir=", "config.workdir must be a folder"),
        ("corpus.jsonl", "unexpected argument"),
    ],
)
def test_a_slip_is_refused_with_its_fix(keel, tmp_path, flags, message):
    ran = keel(train, f"--workdir={tmp_path / 'run'}", "--json", *flags.split(), status=2)
    assert message in ran.err and message in ran.json["error"]
    assert keel(train, f"--workdir={tmp_path / 'run'}", *flags.split(), status=2).out == ""
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("confg", "NameError"),
        ("c.lerning_rate = 1.0", '.*"learning_rate"'),
        ("c.model.update(rnn_layer=5)", '.*"rnn_layers"'),
    ],
)
def test_a_fault_in_a_users_recipe_is_named_by_line(tmp_path, line, message):
    (tmp_path / "mine.py").write_text(
        f"from configs import ds2\ndef get_config():\n c = ds2.get_config()\n {line}\n return c"
    )
    with pytest.raises(Refusal, match=rf"mine\.py:4: {message}"):
        load_recipe(str(tmp_path / "mine.py"))


@pytest.mark.parametrize("recipe", sorted({path.name for path in PACKAGED.glob("*.py")} - {"__init__.py", "base.py"}))
def test_every_recipe_loads_from_any_folder_and_survives_json(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_recipe(f"configs/{recipe}")
    assert config.workdir == f"runs/{recipe.removesuffix('.py')}"
    assert from_json(json.loads(json.dumps(config.to_dict()))).to_dict() == config.to_dict()


def test_a_users_own_configs_package_does_not_hide_the_packaged_recipes(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/__init__.py").touch()
    (tmp_path / "configs/mine.py").write_text("from configs.ds2_an4 import get_config")
    program = "from common.config.recipes import load_recipe; print(load_recipe('configs/mine.py').task)"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env, text=True) == "asr\n"
