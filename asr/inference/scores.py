"""Scores a speech model on a corpus: whole clips in batches, or each as a stream."""

import collections
from typing import TYPE_CHECKING, Any, NamedTuple

from asr.corpus import Utterance
from asr.data.batches import EvaluationBatches
from asr.decoding import Greedy
from asr.inference.streaming import delays
from asr.metrics import comparison
from asr.metrics.rates import error_rates
from asr.metrics.scoring import SpeechScorer
from common.data.findings import Findings
from common.hardware.devices import Hardware
from common.io.console import Progress
from common.io.errors import BadFile
from common.training.evaluation import Evaluation, Evaluator

if TYPE_CHECKING:
    from asr.inference.recognizer import Recognizer

# On a CPU, a model of this many weights spends more time on padding than on compiling, until it has this many shapes.
_LARGE_MODEL = 50e6
_MANY_BUCKETS = 20


class Scores(NamedTuple):
    """What `Recognizer.evaluate` gives."""

    evaluation: Evaluation
    findings: Findings  # Its `problems` are the references that can't be read, whose words count as errors.

    @property
    def metrics(self) -> dict[str, Any]:
        """Of the whole set: `wer`, `cer`, their 95% intervals, and the totals of each kind of error."""
        return {name: value for name, value in self.evaluation.metrics.items() if name != "hypotheses"}

    @property
    def examples(self) -> list[dict[str, Any]]:
        """One for each utterance, in the manifest's order.

        Each has `file`, `reference`, `hypothesis`, `wer`, `cer`, `words`, and `errors`, which is the sum of
        `substitutions`, `insertions` and `deletions`. A segment of a recording also has its `offset`.
        """
        return [
            row | {"errors": row["word_errors"]} | error_rates(row) for row in self.evaluation.metrics["hypotheses"]
        ]


def score_whole(model: "Recognizer", utterances: list[Utterance]) -> Evaluation:
    """Short clips go in batches, and each long one in chunks."""
    hypotheses: dict[int, str] = {}  # By `id`, since a manifest may list an utterance twice.

    def keep(utterance: Utterance, text: str) -> None:
        hypotheses[id(utterance)] = text

    decode = None if isinstance(model.decoder, Greedy) else model.decode
    scorer = SpeechScorer(model.vocabulary, model.normalize, decode, keep, model.joint)
    longest = 2 * model.config.decoder.window_seconds
    evaluation = model.score([one for one in utterances if one.duration <= longest], scorer)
    for utterance in utterances:
        if utterance.duration > longest:
            try:
                keep(utterance, model.text_of(utterance.clip))
            except BadFile as fault:
                evaluation.broken.append(fault)
    texts = [hypotheses.get(id(utterance), "") for utterance in utterances]
    evaluation.metrics.update(comparison.summarise(utterances, texts))
    return evaluation


def score_streams(model: "Recognizer", utterances: list[Utterance], chunk_ms: float) -> Evaluation:
    """Each clip is played through a stream."""
    results = delays.stream_corpus(utterances, lambda: model.stream(chunk_ms), model.steps.rows)
    metrics = comparison.summarise(utterances, [result.text for result in results])
    for row, result in zip(metrics["hypotheses"], results, strict=True):
        row["delays"] = list(result.words)
    metrics |= {"chunk_ms": chunk_ms, **delays.summarise(results)}
    return Evaluation(metrics, [], [result.fault for result in results if result.fault])


def score_in_batches(
    model: "Recognizer", hardware: Hardware, utterances: list[Utterance], scorer: SpeechScorer
) -> Evaluation:
    if not utterances:
        return Evaluation(scorer.metrics(collections.defaultdict(int)), [], [])
    devices = hardware.devices
    on_cpu = devices[0].platform == "cpu"
    # One clip is work enough for a CPU under a model of the waveform, and more would only spill its cache.
    share = 0 if on_cpu and model.frontend.hop == 1 else 1
    is_large = sum(array.size for array in model.network.shapes.named().values()) > _LARGE_MODEL
    buckets = _MANY_BUCKETS if on_cpu and is_large else model.config.data.buckets
    batches = EvaluationBatches(utterances, model.frontend, model.vocabulary, buckets, len(devices), share)
    evaluator = Evaluator(model.network, scorer, hardware)
    with Progress("batch", len(batches)) as progress:
        return evaluator(model.weights, batches, progress.advance, use_workers=model.config.loader.workers != 0)
