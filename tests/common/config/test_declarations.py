"""What comes from a field's one declaration."""

import copy

import pytest

from common import Refusal
from common.config import reference
from common.config.changes import training_changes
from common.config.declarations import fields_of
from common.config.recipes import edited, from_program, load_recipe, packaged_recipes
from common.config.values import fields, to_json
from configs import base, ds2
from tests.conftest import ROOT


def test_the_manuals_reference_is_that_of_the_declarations():
    assert (ROOT / "docs/fields.md").read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("recipe", packaged_recipes())
def test_a_recipe_names_itself_and_has_only_declared_fields_within_their_limits(recipe):
    config, given = from_program(load_recipe(recipe))
    assert config.recipe == recipe and given.keys() == {"workdir"}
    assert dict(fields(config)).keys() <= fields_of(config).keys()


def test_only_keels_variant_is_part_of_the_recipe():
    assert not edited(ds2.get_config("large"))
    mine = base.with_variant(ds2.get_config(), "mine", mine=lambda config: config.update(seed=3))
    assert mine.recipe == "configs/ds2.py" and edited(mine).keys() == {"seed"}


def test_a_program_gets_the_limits_and_the_nearest_name():
    config = ds2.get_config()
    with pytest.raises(AttributeError, match="learning_rate"):
        config.learning_rat = 0.1
    config.model.dropout = 1.0
    with pytest.raises(Refusal, match=r"config\.model\.dropout must be at least 0 and below 1"):
        from_program(config)


def test_a_length_from_a_program_replaces_the_recipes_as_a_flag_does():
    config = ds2.get_config()
    config.num_epoch = 2
    assert from_program(config)[0].min_step == 0 < config.min_step


def test_free_fields_make_no_other_experiment():
    old = ds2.get_config()
    new = copy.deepcopy(old)
    new.update(log_every=1, total_step=5, seed=1)
    new.decoder.beam = 2
    assert training_changes(to_json(old), new).keys() == {"seed"}
