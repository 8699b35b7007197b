"""The flags of the commands that use a trained writer."""

from typing import TYPE_CHECKING

from absl import flags

from common import cli
from examples.paper_writer.recipe import TASK

if TYPE_CHECKING:
    from common import Trained
    from examples.paper_writer.search import Search


def writer_flags() -> flags.FlagValues:
    values = cli.new_flags()
    cli.define_model_flags(values)
    flags.DEFINE_integer("beam", 4, "The beam's width.", lower_bound=1, flag_values=values)
    flags.DEFINE_integer("min_len", 4, "The fewest words to write.", lower_bound=0, flag_values=values)
    flags.DEFINE_integer("max_len", None, "The most; by default as in training.", lower_bound=1, flag_values=values)
    return values


def open_writer(values: flags.FlagValues) -> tuple["Trained", "Search"]:
    from examples.paper_writer.model import build
    from examples.paper_writer.search import Search

    trained = cli.load(values, TASK, build)
    return trained, Search(values.beam, values.min_len, values.max_len or trained.config.data.max_words)
