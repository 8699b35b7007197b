"""The flags of the commands that use a trained writer."""

from typing import TYPE_CHECKING

from absl import flags

from common import Refusal, cli
from examples.paper_writer.recipe import TASK
from examples.paper_writer.vocabulary import END

if TYPE_CHECKING:
    from common import Trained
    from examples.paper_writer.search import Search


def writer_flags() -> flags.FlagValues:
    values = cli.new_flags()
    cli.define_model_flags(values)
    flags.DEFINE_integer("beam", 4, "The beam's width.", lower_bound=1, flag_values=values)
    about = "The fewest words to write; by default half those of the mean training abstract."
    flags.DEFINE_integer("min_len", None, about, lower_bound=0, flag_values=values)
    flags.DEFINE_integer("max_len", None, "The most; by default as in training.", lower_bound=1, flag_values=values)
    return values


def open_writer(values: flags.FlagValues) -> tuple["Trained", "Search"]:
    from examples.paper_writer.model import build
    from examples.paper_writer.search import Search

    trained = cli.load(values, TASK, build)
    max_words = values.max_len or trained.config.data.max_words
    min_words = values.min_len
    if min_words is None:  # Left to itself, the search ends after one sentence.
        counts = trained.assets["counts"]
        mean_words = sum(counts) // counts[END] - 1
        min_words = max(min(mean_words, max_words) // 2, 4)
    elif min_words > max_words:
        raise Refusal(f"--min_len={min_words} is more than the most words, {max_words}. Lower it, or raise --max_len.")
    return trained, Search(values.beam, min_words, max_words)
