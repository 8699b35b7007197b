"""Word and character error rates, from sums over a whole set."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from asr.corpus import Utterance
from asr.data.batches import Clip
from asr.decoding import greedy
from asr.decoding.joint import joint_search
from asr.decoding.options import Joint
from asr.loss.sequence import alignable, ctc_loss
from asr.metrics.rates import edits, error_rates
from asr.models import emitted
from asr.text.normalizer import Normalizer
from asr.text.vocabulary import Vocabulary
from common.data.plans import Row
from common.layers.mode import Mode
from common.task import Rows, Scorer, Sums

_COLLAPSED = 0.02  # Characters predicted for each one in the references.


class SpeechScorer(Scorer):
    goal = "wer"

    def __init__(
        self,
        vocabulary: Vocabulary,
        normalize: Normalizer,
        decode: Callable[[np.ndarray], str] | None = None,
        keep: Callable[[Utterance, str], None] | None = None,
        joint: Joint | None = None,
    ) -> None:
        """`decode(emissions)` or a `joint` search takes the place of greedy decoding. `keep` is shown each text."""
        self._joint = joint
        self._vocabulary = vocabulary
        self._normalize = normalize
        self._decode = decode
        self._keep = keep

    def infer(self, model: Any, rows: Rows, mode: Mode) -> Rows:
        found: Rows = {}
        if self._joint:
            logits, encoded, mask = model.encode(rows["features"], rows["frames"], mode)
            emissions = jax.nn.log_softmax(logits.astype(jnp.float32))
            texts = joint_search(model.attention_decoder, encoded, emissions, mask, self._vocabulary.blank, self._joint)
            found = {"tokens": texts.tokens[:, 0]}
        else:
            logits = model(rows["features"], rows["frames"], mode)
        if self._decode:
            found["emissions"] = jax.nn.log_softmax(logits.astype(jnp.float32))
        frames = emitted(model, rows["frames"])
        targets = frames, rows["labels"], rows["label_count"]
        return found | {
            "best": logits.argmax(-1),
            "frames": frames,
            "loss": ctc_loss(logits, *targets, self._vocabulary.blank),
            "labels": jnp.where(alignable(*targets), jnp.maximum(rows["label_count"], 1), 0),
        }

    def score(self, item: Clip, row: Row, output: Row | None) -> tuple[Sums, str]:
        reference = item.utterance.text
        if output is None:  # A broken file's words count as deletions. Leaving them out would flatter the model.
            return edits(reference, "") | {"utterances": 1}, ""
        best = output["best"][: output["frames"]]
        hypothesis = self.hypothesis(output)
        if self._keep:
            self._keep(item.utterance, hypothesis)
        sums = edits(reference, hypothesis)
        line = f"  label: {reference}\n  heard: {hypothesis}  (CER {error_rates(sums)['cer']:.0%})"
        sums |= {"utterances": 1, "predicted": len(hypothesis), "frames": len(best)}
        sums |= {
            "blanks": int((best == self._vocabulary.blank).sum()),
            "loss": float(output["loss"]),
            "labels": int(output["labels"]),
        }
        return sums, line

    def hypothesis(self, output: Row) -> str:
        best = output["best"][: output["frames"]]
        if self._decode:
            return self._decode(output["emissions"][: len(best)])
        tokens = output["tokens"] if self._joint else greedy(best, self._vocabulary.blank)
        return self._normalize(self._vocabulary.decode(tokens))

    def metrics(self, totals: Sums) -> dict[str, Any]:
        return {
            **error_rates(totals),
            "utterances": totals["utterances"],
            "loss": totals["loss"] / max(totals["labels"], 1),
            "blank_share": totals["blanks"] / max(totals["frames"], 1),
            "length_ratio": totals["predicted"] / max(totals["characters"], 1),
        }

    def headline(self, metrics: Mapping[str, Any]) -> str:
        return f"WER {metrics['wer']:.2%}, CER {metrics['cer']:.2%}, {metrics['blank_share']:.0%} blank frames"

    def collapse(self, metrics: Mapping[str, Any]) -> str:
        if metrics["length_ratio"] >= _COLLAPSED:
            return ""
        return (
            f"the model predicts almost nothing: {metrics['blank_share']:.0%} of its frames are blank.\n"
            "  CTC always starts like this, and usually leaves it within some hundreds of steps, so first train\n"
            "  for longer. If it lasts, lower --learning_rate, start on shorter clips (--max_duration), and\n"
            "  listen to a few to check that the transcripts belong to the audio."
        )
