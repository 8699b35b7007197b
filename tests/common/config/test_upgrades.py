"""Workdirs that the first release wrote. `released/` has the config.json of each task's default recipe then."""

import importlib
import json
from pathlib import Path

import pytest

from common.config.changes import differences
from common.config.recipes import load_recipe
from common.config.upgrades import upgraded
from common.config.values import fields
from tests.toy import last_weights

# Today's recipes read the data otherwise. A resumed run takes these fields from its workdir, and so reads as it began.
KEPT_ON_RESUMING = {
    "ds2": {"text.version", "text.markers", "data.ffmpeg"},
    "deeplab": {"data.rgb", "data.trust_layout"},
}


@pytest.mark.parametrize("recipe", KEPT_ON_RESUMING)
def test_a_released_config_gets_every_field_and_is_still_its_recipes_run(recipe):
    stored = upgraded(json.loads((Path(__file__).parent / f"released/{recipe}.json").read_text()))
    today = importlib.import_module(f"configs.{recipe}").get_config()
    today.update(workdir=stored["workdir"], recipe="")
    assert dict(fields(stored)).keys() == dict(fields(today)).keys()
    assert differences(stored, today).keys() == KEPT_ON_RESUMING[recipe]


def test_such_a_run_resumes_and_opens_but_not_under_a_new_setting(toy_train, tmp_path):
    toy_train("--total_step=3", "--max_minutes=1e-9", status=75)
    released = json.loads((Path(__file__).parent / "released/ds2.json").read_text())
    stored = json.loads((path := tmp_path / "run/config.json").read_text())
    old = {name: value for name, value in stored.items() if name in released}
    path.write_text(json.dumps(old))
    assert "average" not in old and last_weights(tmp_path / "run")
    assert "average.ema: 0.0 -> 0.9" in toy_train("--total_step=3", "--config.average.ema=0.9", status=2).err
    assert "Resuming from step 1" in toy_train("--total_step=3").err


def test_a_recipe_that_lacks_newer_fields_gets_them(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "from configs import deeplab\n"
        "def get_config():\n"
        "    config = deeplab.get_config().unlock()\n"
        "    del config.loss, config.model.vit\n"
        "    return config\n"
    )
    assert dict(fields(load_recipe(str(path)))) == dict(fields(load_recipe("configs/deeplab.py"))) | {
        "workdir": "runs/mine"
    }
