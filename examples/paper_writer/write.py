"""Drafts an abstract from a title and related terms.

python -m examples.paper_writer.write --model=runs/writer --title="Does aspirin prevent stroke?" --terms=aged,risk
"""

import sys

from absl import flags

from common import Refusal, cli
from examples.paper_writer.data import Paper
from examples.paper_writer.flags import open_writer, writer_flags
from examples.paper_writer.vocabulary import Vocabulary

FLAGS = writer_flags()
flags.DEFINE_string("title", None, "The paper's title.", required=True, flag_values=FLAGS)
flags.DEFINE_string("terms", "", "Related terms, with commas between them.", flag_values=FLAGS)


def main(_: list[str]) -> cli.Outcome:
    from examples.paper_writer.search import write

    trained, search = open_writer(FLAGS)
    vocabulary = Vocabulary(trained.assets["words"])
    title = vocabulary.split(FLAGS.title)
    if not title:
        raise Refusal("--title has no words. Give the paper's title.")
    terms = list(dict.fromkeys(word for term in FLAGS.terms.split(",") for word in vocabulary.split(term)))
    text = " ".join(write(trained, [Paper("--title", title, terms)], search)[0])
    return cli.Outcome({"model": trained.name, "title": title, "terms": terms, "text": text}, text)


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
