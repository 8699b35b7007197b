"""Builds an n-gram language model from text, and writes it as ARPA.

python -m asr.lm --text=sentences.txt --output=lm.arpa.gz [--order=4]

The text has one sentence a line. In an unspaced script, such as Chinese, each character counts as a word.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from asr.cli.flags import corpus_options, define_manifest_flags
from asr.text.normalizer import Normalizer, split_words
from common.cli import command
from common.data.lists import read_lines
from common.io.console import count
from common.io.errors import Refusal
from common.io.files import claim_output

FLAGS = command.new_flags()
flags.DEFINE_multi_string("text", [], "A text file, gzipped or not. It may repeat.", flag_values=FLAGS)
define_manifest_flags(FLAGS, "A speech corpus whose transcripts to use. It may repeat.", required=False)
flags.DEFINE_string("output", None, "The file to write. A name in .gz is gzipped.", required=True, flag_values=FLAGS)
flags.DEFINE_integer("order", 3, "The most words in an n-gram.", 1, 10, flag_values=FLAGS)
flags.DEFINE_string(
    "model", "", "Normalise the text as this model does. By default: lower case, no punctuation.", flag_values=FLAGS
)
flags.DEFINE_bool(
    "segmented", False, "The text has spaces between its words, even in an unspaced script.", flag_values=FLAGS
)


def main(_: list[str]) -> command.Outcome:
    output = Path(FLAGS.output).expanduser()
    sources = [*FLAGS.text, *(FLAGS.manifest or ())]
    if not sources:
        raise Refusal("name the text to learn from, with --text or --manifest.")
    claim_output(output, sources, "--output")
    from asr.decoding.arpa import encode_arpa
    from asr.decoding.kneser_ney import estimate
    from common.io import storage

    normalize = Normalizer()
    if FLAGS.model:
        from asr.pretrained.sources import open_model

        normalize = Normalizer(**open_model(FLAGS.model, weights=False).config.text)
    split = str.split if FLAGS.segmented else split_words
    unmarked = (line.replace("<s>", " ").replace("</s>", " ") for line in _lines())
    # The normaliser would drop <unk>, which to a language model is a word.
    normalized = (" <unk> ".join(map(normalize, re.split("(?i)<unk>", line))) for line in unmarked)
    sentences = filter(None, map(split, normalized))
    first = next(sentences, None)
    if first is None:
        raise Refusal(f"there is no word in {', '.join(sources)}. Put one sentence on each line.")
    model = estimate(itertools.chain([first], sentences), FLAGS.order)
    storage.write_file(output, encode_arpa(model, gzipped=output.suffix == ".gz"))
    sizes = [len(order.grams) for order in model.orders]
    text = f"Wrote {output}: {', '.join(count(size, f'{n}-gram') for n, size in enumerate(sizes, 1))}."
    advice = f"Tune it for a model: python -m asr.tune --model=MODEL --manifest=DEV --lm={output}"
    return command.Outcome({"output": str(output), "order": len(sizes), "ngrams": sizes}, f"{text}\n{advice}")


def _lines() -> Iterator[str]:
    from asr.corpus import read_corpus

    for file in FLAGS.text:
        for _, line in read_lines(Path(file).expanduser()):
            yield line
    for manifest in FLAGS.manifest or ():
        for utterance in read_corpus(manifest, **corpus_options(FLAGS)):
            yield utterance.text


if __name__ == "__main__":
    sys.exit(command.run(main, FLAGS, __doc__))
