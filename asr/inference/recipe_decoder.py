"""The decoder that a recipe asks for: checked before the first step, then tuned and stored after the last."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from asr.corpus import Utterance
from asr.decoding import Greedy, stored
from asr.decoding.arpa import encode_arpa
from asr.decoding.beam import BeamDecoder
from asr.decoding.kneser_ney import estimate
from asr.decoding.options import LM_WORDS, Search
from asr.inference import lm_tuning
from asr.inference.recognizer import Recognizer
from asr.text.normalizer import Normalizer, split_words
from asr.text.vocabulary import Vocabulary
from common import cluster
from common.hardware.devices import Hardware
from common.io import storage
from common.io.console import count, log
from common.io.outcome import Outcome

TRANSCRIPTS = "transcripts"
_MOST_SECONDS = 1800  # Of dev audio to tune on.


class RecipeDecoder:
    """If the recipe names no language model, it only scores the decoder that the workdir has."""

    def __init__(
        self, config: ConfigDict, texts: Iterable[str], dev: Sequence[Utterance], vocabulary: Vocabulary
    ) -> None:
        """`texts` are those of training alone, so that a dev score owes nothing to its own transcripts."""
        self._workdir = config.workdir
        self._outage_seconds = config.data.outage_seconds
        self._tune = config.decoder.tune
        self._is_hybrid = config.hybrid.attention > 0
        self._dev = dev[:: int(sum(one.duration for one in dev) // _MOST_SECONDS) + 1]
        self._lm = b""  # Its file's contents, since the file may be gone or changed by the end of the run.
        fields = config.decoder
        if not (fields.lm and cluster.is_leader()):
            return
        lexicon = LM_WORDS if fields.lexicon else ""
        weights = {name: fields[name] for name in ("beam", "lm_weight", "word_bonus")}
        self._search = Search(str(fields.lm), lexicon, **weights)
        if fields.lm == TRANSCRIPTS:
            self._lm = encode_arpa(estimate(map(split_words, filter(None, texts)), fields.order), gzipped=True)
        else:
            BeamDecoder(vocabulary, Normalizer(**config.text), self._search)  # It refuses one that can't be used.
            self._lm = Path(fields.lm).expanduser().read_bytes()

    def store(self, hardware: Hardware) -> Outcome:
        return Outcome(*cluster.from_leader(lambda: self._store(hardware)))

    def _store(self, hardware: Hardware) -> tuple[dict[str, Any], str]:
        folder = storage.open_path(self._workdir) / stored.FOLDER
        # The workdir's decoder stays if the recipe has none, or if asr.tune stored it.
        stays = not self._lm or "tuned_on" in (stored.read_notes(folder) or {})
        search = stored.read_search(folder) if stays else self._stored_search(folder)
        if search is None:
            return {}, ""
        recognizer = Recognizer(self._workdir, hardware, "greedy")
        decoder = BeamDecoder(recognizer.vocabulary, recognizer.normalize, search)
        heard = lm_tuning.listen(recognizer, self._dev, self._outage_seconds)
        if self._tune and not stays:
            log.info("Tuning the decoder on the dev set.")
            decoder, _ = lm_tuning.tune(decoder, heard)
        rates = lm_tuning.rates(decoder, heard)
        greedy = lm_tuning.rates(Greedy(recognizer.vocabulary, recognizer.normalize), heard)
        if not stays:
            stored.write_search(folder, decoder.options, rates)
        if rates["wer"] > greedy["wer"]:
            log.warning(f"the language model does harm on the dev set. Remove {folder}, or use --decoder=greedy.")
        if self._is_hybrid:
            log.warning(stored.REPLACES_JOINT)
        lines = [
            f"With its stored language model: WER {rates['wer']:.2%}, against {greedy['wer']:.2%} greedily, "
            f"on {count(len(heard), 'dev utterance')}"
        ]
        if stays and self._lm:
            lines.append(
                f"The decoder that asr.tune stored stays. For the recipe's, remove {folder} and run this again."
            )
        return {"decoder": rates}, "\n".join(lines)

    def _stored_search(self, folder: storage.AnyPath) -> Search:
        """The recipe's search over the workdir's own copy, so that what is scored is what later commands load."""
        return dataclasses.replace(self._search, lm=str(stored.store_lm(folder, self._lm)))
