"""Small released names that nothing in Keel needs."""

from ml_collections import ConfigDict

from asr.decoding.options import Joint, joint_options
from asr.text.tokenizers import TOKENIZERS

SPLITS = {name: kind().split for name, kind in TOKENIZERS.items()}


def recipe_search(config: ConfigDict) -> Joint | None:
    return joint_options(config.decoder, config.hybrid)
