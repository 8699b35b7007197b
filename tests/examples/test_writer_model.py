"""The writer's network, loss and search, against a word-by-word NumPy version and brute force."""

import collections
import itertools

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

from common import Mode, PaddedBatches
from common.layers.network import Network
from examples.paper_writer.data import Paper
from examples.paper_writer.model import Writer
from examples.paper_writer.search import Search, beam_search
from examples.paper_writer.task import Perplexity, writing_loss
from examples.paper_writer.vocabulary import END, Vocabulary

VOCABULARY = Vocabulary(["cell", "gene", "the"])
SYMBOLS = ["</s>", "<unk>", *VOCABULARY.words]
COUNTS = [3, 2, 0, 4, 6]
HOPS = 2
PAPERS = [
    # An unknown word in both sources, one in the terms alone, one in neither, and a known word twice in the title.
    Paper("a", ["the", "zorb", "the", "cell"], ["zorb", "quux", "gene"], ["zorb", "the", "quux", "lost", "gene"]),
    Paper("b", ["gene", "blip"], [], ["blip", "cell"]),
    Paper("c", ["cell"], ["flub"], ["the"]),
]


def network(copy=True):
    settings = ConfigDict(dict(width=4, attention_width=3, hops=HOPS, dropout=0.2, output_dropout=0.2, copy=copy))
    return Network(lambda rngs: Writer(len(VOCABULARY), settings, rngs))


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda like: rng.normal(0, 0.7, like.shape).astype(np.float32), network().shapes)


@pytest.fixture(scope="module")
def rows():
    """The papers, and then a row that only pads the batch."""
    blank = PaddedBatches(PAPERS, VOCABULARY.encode, 4).plan(0).blank
    rows = {name: np.stack([array] * (len(PAPERS) + 1)) for name, array in blank.items()}
    for number, paper in enumerate(PAPERS):
        for name, array in VOCABULARY.encode(paper).items():
            rows[name][number, : len(array)] = array
    return rows


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def by_hand(weights, paper, text, copy=True):
    """For each word of `text` and then its end: {word: probability}, and the overlap with the coverage."""
    w = {name: array.astype(float) for name, array in weights.params.items()}

    def dense(name, *parts):
        return np.concatenate(parts, -1) @ w[f"{name}.kernel"] + w.get(f"{name}.bias", 0)

    def embed(words):
        return w["embedding"][[SYMBOLS.index(word if word in SYMBOLS else "<unk>") for word in words]]

    def gru(name, x, h):
        a, b = dense(f"{name}.input", x).reshape(3, -1), dense(f"{name}.recurrent", h).reshape(3, -1)
        keep = sigmoid(a[1] + b[1])
        return keep * h + (1 - keep) * np.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])

    def read(name, words):
        return np.array(list(itertools.accumulate(embed(words), lambda h, x: gru(name, x, h), initial=np.zeros(4)))[1:])

    def attend(name, query, values, coverage):
        seen = 0 if coverage is None else np.outer(coverage, w[f"{name}.coverage"])
        on = softmax(np.tanh(dense(f"{name}.key", values) + dense(f"{name}.query", query) + seen) @ w[f"{name}.score"])
        return on @ values, on

    def memory(name, query, coverage=None):
        for hop in range(HOPS):
            context, on = attend(f"{name}.hops.{hop}", query, embed(paper.terms), coverage)
            query = query + context
        return context, on

    forwards, backwards = read("forwards", paper.title), read("backwards", paper.title[::-1])
    title = np.concatenate([forwards, backwards[::-1]], -1)
    h, _ = memory("first_memory", dense("summary", forwards[-1], backwards[-1]))
    title_coverage, term_coverage = np.zeros(len(paper.title)), np.zeros(len(paper.terms))
    for x in embed(["</s>", *text]):
        h = gru("decoder", x, h)
        title_context, on_title = attend("attention", h, title, title_coverage)
        term_context, on_terms = memory("memory", h, term_coverage)
        overlap = np.minimum(on_title, title_coverage).sum() + np.minimum(on_terms, term_coverage).sum()
        title_coverage, term_coverage = title_coverage + on_title, term_coverage + on_terms
        generated = softmax(w["embedding"] @ dense("output", h, title_context, term_context) + w["bias"])
        generating = sigmoid(dense("generate_gate", h, x))[0] if copy else 1
        from_title = sigmoid(dense("title_gate", title_context, term_context))[0] if paper.terms else 1
        chances = collections.Counter(dict(zip(SYMBOLS, generating * generated, strict=True)))
        for words, on, share in (paper.title, on_title, from_title), (paper.terms, on_terms, 1 - from_title):
            for word, weight in zip(words, on, strict=True) if copy else ():
                chances[word] += (1 - generating) * share * weight
        yield chances, overlap


def with_chances(weights, paper, text, copy=True):
    return zip([*text, "</s>"], by_hand(weights, paper, text, copy), strict=True)


@pytest.fixture(scope="module")
def outputs(weights, rows):
    """All in one compilation."""

    @jax.jit
    def run(weights, rows):
        models = {copy: network(copy).bind(weights) for copy in (True, False)}
        return {
            "distribution": models[True](rows["title"], rows["terms"], rows["target"], Mode()).distribution(),
            "terms": {copy: writing_loss(model, rows, Mode(), 0.5).terms for copy, model in models.items()},
            "surprise": Perplexity(COUNTS).infer(models[True], rows, Mode()),
        }

    return jax.device_get(run(weights, rows))


def test_the_distribution_sums_to_1_over_the_vocabulary_and_the_copied_words(weights, outputs):
    for paper, distributions in zip(PAPERS, outputs["distribution"], strict=False):
        for (chances, _), distribution in zip(by_hand(weights, paper, paper.abstract), distributions, strict=False):
            words = ["</s>", *VOCABULARY.decode(np.arange(len(chances)), paper)]
            assert distribution.sum() == pytest.approx(1, abs=1e-5)
            assert dict(zip(words, distribution, strict=False)) == pytest.approx(chances, abs=1e-5)


@pytest.mark.parametrize("copy", [True, False])
def test_the_loss_is_each_texts_mean_and_padding_counts_for_nothing(weights, outputs, copy):
    likelihood = coverage = 0
    for paper in PAPERS:
        steps = list(with_chances(weights, paper, paper.abstract, copy))
        likelihood += np.mean([-np.log(chances.get(word, chances["<unk>"])) for word, (chances, _) in steps])
        coverage += np.mean([overlap for _, (_, overlap) in steps])
    assert tuple(outputs["terms"][copy]["likelihood"]) == pytest.approx((likelihood, 3, 1.0), rel=1e-5)
    assert tuple(outputs["terms"][copy]["coverage"]) == pytest.approx((coverage, 3, 0.5), rel=1e-5)


def test_each_perplexity_scores_an_unknown_word_as_the_one_unknown_symbol(weights, rows, outputs):
    def perplexity(copy):
        logs = []
        for paper in PAPERS:
            for word, (chances, _) in with_chances(weights, paper, paper.abstract, copy):
                unknown = sum(chance for other, chance in chances.items() if other == "<unk>" or other not in SYMBOLS)
                logs.append(np.log(chances[word] if word in SYMBOLS else unknown))
        return np.exp(-np.mean(logs))

    scorer = Perplexity(COUNTS)
    totals = collections.Counter()
    for number, paper in enumerate(PAPERS):
        row, output = jax.tree.map(lambda array: array[number], (rows, outputs["surprise"]))  # noqa: B023
        totals.update(scorer.score(paper, row, output)[0])
    unigram = (4**3 * 3**4 * 1 * 5 * 7**2 / 20**11) ** (-1 / 11)  # 3 ends, 4 unknown, cell, gene and the twice.
    expected = dict(perplexity=perplexity(True), generator_perplexity=perplexity(False), unigram_perplexity=unigram)
    assert scorer.metrics(totals) == pytest.approx(expected, rel=1e-5)


def test_a_wide_beam_finds_what_exhaustive_search_does(weights, rows):
    search = Search(beam=128, min_words=2, max_words=3)  # There are at most 113 texts.

    @jax.jit
    def run(weights):
        model = network().bind(weights)
        encoded = model.encode(rows["title"], rows["terms"], Mode())
        return jax.vmap(lambda *row: beam_search(model, VOCABULARY.ids(["the"]), search, Mode(), *row))(*encoded)

    def best(weights, paper, obeys_rule):
        words = dict.fromkeys(VOCABULARY.words + paper.title + paper.terms)
        texts = [list(text) for length in (2, 3) for text in itertools.product(words, repeat=length)]
        if obeys_rule:
            texts = [text for text in texts if all(text.count(word) == 1 for word in text if word != "the")]

        def mean_log_probability(text):
            return np.mean([np.log(chances[word]) for word, (chances, _) in with_chances(weights, paper, text)])

        return max(texts, key=mean_log_probability)

    found = []
    for favourite in "</s>", "<unk>", "gene", "the":
        bias = np.float32([4 * (symbol == favourite) for symbol in SYMBOLS])
        biased = weights.replacing({"bias": bias})
        for paper, ids in zip(PAPERS, run(biased), strict=False):
            found.append(VOCABULARY.decode(np.asarray(ids), paper))
            assert found[-1] == best(biased, paper, obeys_rule=True)
            assert (ids[len(found[-1]) :] == END).all()
        if favourite == "gene":
            assert best(biased, PAPERS[-1], obeys_rule=False) != found[-1]
    assert {len(text) for text in found} == {2, 3}
    assert any(text.count("the") > 1 for text in found)
    assert {word for text in found for word in text} - set(SYMBOLS), "no text has a copied word"
