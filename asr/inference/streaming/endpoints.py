"""Decodes emissions as they come, and ends an utterance at a pause or at its longest, which bounds the search."""

from collections.abc import Callable, Iterable

import numpy as np

from asr.decoding import Decoder, Hypothesis
from asr.decoding.alignment import Word, align_words
from asr.inference import chunking
from asr.inference.transcripts import Transcript
from asr.text.vocabulary import Vocabulary

Timing = Callable[[list[Word], int], Iterable[Word]]  # Gives seconds to words that count from this frame.


class Endpointer:
    """A frame is silent if its likeliest symbol is the blank or a space. The ends don't depend on the chunks."""

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, timed: Timing, pause: int, longest: int) -> None:
        """`pause` and `longest` are in frames."""
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._timed = timed
        self._pause = pause
        self._longest = longest
        self._is_spoken = np.array([bool(spelling.strip()) for spelling in vocabulary.spellings])
        self._first_frame = 0  # Of the open utterance, in the stream.
        self._restart()

    @property
    def partial(self) -> str:
        """The open utterance's likeliest text so far."""
        return self._search.partial()

    def hear(self, emissions: np.ndarray) -> list[Transcript]:
        """The utterances that these frames end. One with no text is left out."""
        ended = []
        while len(emissions):
            count = self._frames_until_end(emissions)
            self._held.append(emissions[:count])
            self._search.extend(emissions[:count])
            emissions = emissions[count:]
            if self._has_paused():
                ended += self.end()
            elif self._is_too_long():
                held = np.concatenate(self._held)
                head = next(chunking.between_pauses([held], len(held) - 1, self._vocabulary))
                ended += self._ended(head, self._decoder(head)[0])
                emissions = np.concatenate([held[len(head) :], emissions])
        return ended

    def end(self) -> list[Transcript]:
        """Ends the open utterance here."""
        return self._ended(np.concatenate(self._held), self._search.hypotheses()[0]) if self._held else []

    def _ended(self, emissions: np.ndarray, best: Hypothesis) -> list[Transcript]:
        words = list(self._timed(align_words(emissions, best.tokens, self._vocabulary), self._first_frame))
        self._first_frame += len(emissions)
        self._restart()
        return [Transcript(best.text, words)] if best.text else []

    def _restart(self) -> None:
        self._search = self._decoder.start()
        self._held: list[np.ndarray] = []
        self._silence = 0  # The silent frames at the end.
        self._length = 0  # The frames from the first that wasn't silent.

    def _frames_until_end(self, emissions: np.ndarray) -> int:
        """How many of these belong to the open utterance. It counts them in."""
        for count, is_spoken in enumerate(self._is_spoken[emissions.argmax(-1)], start=1):
            self._silence = 0 if is_spoken else self._silence + 1
            if is_spoken or self._length:
                self._length += 1
            if self._has_paused() or self._is_too_long():
                return count
        return len(emissions)

    def _has_paused(self) -> bool:
        """Before any speech the search seldom starts afresh, since a word's first letter may be a faint one."""
        return self._silence >= (self._pause if self._length else self._longest)

    def _is_too_long(self) -> bool:
        return self._length >= self._longest
