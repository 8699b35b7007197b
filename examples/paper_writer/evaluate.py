"""Scores a trained writer by perplexity, BLEU and ROUGE-L, each beside a baseline.

python -m examples.paper_writer.evaluate --model=runs/writer --data_path=data/pubmed
"""

import re
import statistics
import sys
import types

from absl import flags

import common
from common import Refusal, cli
from examples.paper_writer.data import read_papers
from examples.paper_writer.flags import open_writer, writer_flags
from examples.paper_writer.vocabulary import Vocabulary

FLAGS = writer_flags()
flags.DEFINE_string("data_path", None, "The folder that has the split.", required=True, flag_values=FLAGS)
flags.DEFINE_string("split", "test", "The file to score, without its .txt.", flag_values=FLAGS)

_SHOWN = """\
{model} on {papers:,} papers
perplexity  {perplexity:.1f}  (its generator alone {generator_perplexity:.1f}, a unigram model {unigram_perplexity:.1f})
BLEU        {bleu:.2%}  (repeating the title {title_bleu:.2%})
ROUGE-L     {rouge_l:.2%}  (repeating the title {title_rouge_l:.2%})
words       {words:.1f} a text  (the references {reference_words:.1f})"""


def overlap(texts: list[list[str]], references: list[list[str]]) -> dict[str, float]:
    """Corpus BLEU-4 on the words as they are, and the mean F1 of ROUGE-L without punctuation. Both are fractions."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import BLEU

    written = [" ".join(words) for words in texts]
    wanted = [" ".join(words) for words in references]
    # The library's own rule, for any script. It would drop every letter that is not ASCII.
    tokenizer = types.SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
    rouge = map(RougeScorer(["rougeL"], tokenizer=tokenizer).score, wanted, written)
    return {
        "bleu": BLEU(tokenize="none", force=True).corpus_score(written, [wanted]).score / 100,
        "rouge_l": statistics.fmean(scores["rougeL"].fmeasure for scores in rouge),
    }


def main(_: list[str]) -> cli.Outcome:
    for module in "sacrebleu", "rouge_score":
        common.require_extra(module, "writer", "scoring texts")
    from examples.paper_writer.search import write
    from examples.paper_writer.task import SCORED_AT_ONCE, Perplexity

    trained, search = open_writer(FLAGS)
    papers, problems = read_papers(FLAGS.data_path, FLAGS.split, trained.config.data.get("lower", False))
    if problems:
        raise Refusal(f"{problems[0]}\n  Only a whole file is scored. Its bad lines: {len(problems):,}.")
    encode = Vocabulary(trained.assets["words"]).encode
    batches = common.PaddedBatches(papers, encode, SCORED_AT_ONCE * trained.devices)
    texts = write(trained, papers, search)
    titles = [paper.title for paper in papers]
    references = [paper.abstract for paper in papers]
    data = {
        "model": trained.name,
        "papers": len(papers),
        **trained.evaluate(Perplexity(trained.assets["counts"]), batches),
        **overlap(texts, references),
        **{f"title_{name}": score for name, score in overlap(titles, references).items()},
        "words": statistics.fmean(map(len, texts)),
        "reference_words": statistics.fmean(map(len, references)),
    }
    return cli.Outcome(data, _SHOWN.format(**data))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
