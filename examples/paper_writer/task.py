"""What the engine is given: checked papers in batches, the model, its loss, and its perplexity."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from common import (
    Batches,
    ExampleIndex,
    Finding,
    Findings,
    Gallery,
    Html,
    Losses,
    Mode,
    PaddedBatches,
    Row,
    Rows,
    Scorer,
    Sums,
    Task,
    Term,
    tag,
)
from examples.paper_writer.data import Paper, read_papers
from examples.paper_writer.model import Writer, build
from examples.paper_writer.vocabulary import END, UNKNOWN, Vocabulary

SCORED_AT_ONCE = 25  # Papers on each device.


class WriterTask(Task):
    def __init__(self, config: ConfigDict, examples: ExampleIndex) -> None:
        self._config = config
        self.findings = Findings()
        sets = {split: self._read(split) for split in ("train", "valid")}
        self.findings.raise_refusal()
        sets = examples.settle(sets, load=lambda paper: None)
        self._valid = sets["valid"]
        self._vocabulary = Vocabulary.from_papers(sets["train"], config.data.min_count)

        targets = np.concatenate([[*self._vocabulary.ids(paper.abstract), END] for paper in sets["train"]])
        counts = np.bincount(targets, minlength=len(self._vocabulary))
        self.assets = {"words": self._vocabulary.words, "counts": counts.tolist()}
        self.scorer = Perplexity(self.assets["counts"])
        self.gallery = LeastLikely()
        self.summary = [
            f"Papers: {len(sets['train']):,} to train on, {len(self._valid):,} to validate on",
            f"Vocabulary: {len(self._vocabulary):,}, which lacks {np.mean(targets == UNKNOWN):.1%} of the target words",
        ]
        papers = [self._shortened(paper) for paper in sets["train"]]
        self.batches = PaddedBatches(
            papers, self._vocabulary.encode, config.batch_size, config.seed, by="target", buckets=config.data.buckets
        )

    def build_model(self, rngs: nnx.Rngs) -> Writer:
        return build(self._config, self.assets, rngs)

    def loss(self, model: Writer, rows: Rows, mode: Mode) -> Losses:
        return writing_loss(model, rows, mode, self._config.loss.coverage)

    def dev_sets(self, devices: int, share: float = 1.0) -> Mapping[str, Batches]:
        batch_size = max(int(share * SCORED_AT_ONCE), 1) * devices
        return {"valid": PaddedBatches(self._valid, self._vocabulary.encode, batch_size)}

    def _read(self, split: str) -> list[Paper]:
        papers, problems = read_papers(self._config.data.root, split, self._config.data.lower)
        self.findings.usable += len(papers)
        self.findings.problems += problems
        lines = len(papers) + len(problems)
        self.findings.limit_unusable(f"{split}.txt", problems, lines, self._config.data.max_unusable)
        return papers

    def _shortened(self, paper: Paper) -> Paper:
        limit = self._config.data.max_words
        if len(paper.abstract) > limit:
            reason = f"training reads the first {limit} of its {len(paper.abstract)} words. --max_len sets that."
            self.findings.warnings.append(Finding(paper.file, "long abstract", reason))
        return dataclasses.replace(paper, abstract=paper.abstract[:limit])


def writing_loss(model: Writer, rows: Rows, mode: Mode, coverage: float) -> Losses:
    """Each text's mean over its words of the negative log-likelihood, and of attention that is paid again."""
    prediction = model(rows["title"], rows["terms"], rows["target"], mode)
    target = rows["target"] if model.copy else model.known(rows["target"])
    is_target = rows["is_target"]  # All False in a row that only pads the batch.

    def mean_of_texts(values: jax.Array, weight: float) -> Term:
        means = values.sum(-1, where=is_target) / jnp.maximum(is_target.sum(-1), 1)
        return Term(means.sum(), is_target.any(-1).sum(), weight)

    likelihood = mean_of_texts(_surprise(prediction.probability(target)), 1.0)
    return Losses({"likelihood": likelihood, "coverage": mean_of_texts(prediction.overlap, coverage)})


class Perplexity(Scorer):
    """Per word and END, over the vocabulary's symbols alone, so that models with and without copying compare.

    Every unknown word is the one symbol UNKNOWN. The writer's probability of that is the sum of generating it and of
    copying any unknown word.
    """

    goal = "perplexity"

    def __init__(self, counts: list[int]) -> None:
        """`counts` are those of each symbol in the training targets. The unigram model adds one to each."""
        self._unigram = (np.array(counts) + 1) / (sum(counts) + len(counts))

    def infer(self, model: Writer, rows: Rows, mode: Mode) -> Rows:
        """Each row's negative log-likelihoods, under the names of the perplexities that they become."""
        prediction = model(rows["title"], rows["terms"], rows["target"], mode)
        prediction = prediction._replace(copy_ids=model.known(prediction.copy_ids))
        target = model.known(rows["target"])
        probabilities = {
            "perplexity": prediction.probability(target),
            "generator_perplexity": prediction.generated(target),
            "unigram_perplexity": jnp.asarray(self._unigram)[target],
        }
        return {name: _surprise(each).sum(-1, where=rows["is_target"]) for name, each in probabilities.items()}

    def score(self, item: Paper, row: Row, output: Row | None) -> tuple[Sums, str]:
        assert output, "a paper in memory can always be read"
        return {"words": int(row["is_target"].sum())} | {name: float(total) for name, total in output.items()}, ""

    def metrics(self, totals: Sums) -> dict[str, Any]:
        return {name: float(np.exp(total / totals["words"])) for name, total in totals.items() if name != "words"}


class LeastLikely(Gallery):
    title = "Least likely abstracts"

    def badness(self, sums: Sums) -> float:
        return sums["perplexity"] / sums["words"]

    def draw(self, item: Paper, row: Row, output: Row) -> Html:
        perplexity = np.exp(output["perplexity"] / row["is_target"].sum())
        caption = tag("p", f"{item.file}, perplexity {perplexity:.1f}", class_="note")
        return tag("article", tag("h3", " ".join(item.title)), tag("p", " ".join(item.abstract)), caption)


def _surprise(probability: jax.Array) -> jax.Array:
    """The floor is for a gate that has rounded to 0 or 1."""
    return -jnp.log(jnp.maximum(probability, 1e-30))
