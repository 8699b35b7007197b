"""Reads and writes n-gram models as ARPA text."""

import array
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.data.lists import read_lines
from common.io.errors import Refusal

START = "<s>"
END = "</s>"
UNKNOWN = "<unk>"
NEVER = -99.0  # The format's stand-in for the logarithm of zero.

_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_FIELD = re.compile(r"[^ \t]+")  # A word may hold any other kind of space.


class Order(NamedTuple):
    """The n-grams of one length. Logarithms are to base 10."""

    grams: np.ndarray  # (count, n) word numbers.
    probabilities: np.ndarray
    backoffs: np.ndarray


class Arpa(NamedTuple):
    words: list[str]
    orders: list[Order]


def read_arpa(path: Path) -> Arpa:
    """Anything may come before the line `\\data\\`. The file may be gzipped."""
    lines = ((number, line.strip(" \t")) for number, line in read_lines(path))
    if not any(line == "\\data\\" for _, line in lines):
        raise Refusal(
            f"{path} is not an ARPA model: it has no \\data\\ line. "
            f"To build one from text: python -m asr.lm --text={path} --output=lm.arpa.gz"
        )
    counts, heading = _read_counts(lines)
    words: dict[str, int] = {}
    orders: list[Order] = []
    while heading == f"\\{len(orders) + 1}-grams:":
        length = len(orders) + 1
        order, heading = _read_order(path, lines, length, words)
        if heading and len(order.grams) != counts.get(length):
            stated = f"its header says {counts.get(length, 0):,}"
            raise Refusal(f"{path} has {len(order.grams):,} {length}-grams, and {stated}. Copy or build it again.")
        orders.append(order)
    if heading != "\\end\\" or not words or any(counts[n] for n in counts if n > len(orders)):
        raise Refusal(f"{path} is cut off, or lacks a section: it doesn't go on to \\end\\. Copy or build it again.")
    return Arpa(list(words), orders)


def encode_arpa(model: Arpa, *, gzipped: bool) -> bytes:
    parts = ["\\data\\\n"]
    parts += [f"ngram {length}={len(order.grams)}\n" for length, order in enumerate(model.orders, 1)]
    words = np.array(model.words, object)
    for length, (grams, probabilities, backoffs) in enumerate(model.orders, 1):
        entries = zip(probabilities.tolist(), map(" ".join, words[grams]), backoffs.tolist(), strict=True)
        has_backoffs = length < len(model.orders)
        line = "{:.6f}\t{}\t{:.6f}\n" if has_backoffs else "{:.6f}\t{}\n"
        parts.append(f"\n\\{length}-grams:\n")
        parts.append("".join(line.format(*entry) for entry in entries))
    parts.append("\n\\end\\\n")
    text = "".join(parts).encode()
    return gzip.compress(text, 4, mtime=0) if gzipped else text


def _read_counts(lines: Iterator[tuple[int, str]]) -> tuple[dict[int, int], str]:
    """The header's number of n-grams for each n, and the heading after it."""
    counts: dict[int, int] = {}
    for _, line in lines:
        found = _COUNT.fullmatch(line)
        if not found:
            return counts, line
        counts[int(found[1])] = int(found[2])
    return counts, ""


def _read_order(path: Path, lines: Iterator[tuple[int, str]], length: int, words: dict[str, int]) -> tuple[Order, str]:
    """One section, and the heading after it. Unigrams add to `words`."""
    grams = array.array("i")
    numbers = array.array("f")  # Each n-gram's probability, then its back-off.
    heading = ""
    for number, line in lines:
        if line[0] == "\\":
            heading = line
            break
        fields = line.split() if line.isascii() else _FIELD.findall(line)
        try:
            (backoff,) = fields[length + 1 :] or ["0"]
            numbers.extend((float(fields[0]), float(backoff)))
            if length == 1:
                words.setdefault(fields[1], len(words))
            grams.extend([words[fields[n]] for n in range(1, length + 1)])
        except KeyError as error:
            raise Refusal(f"{path}:{number} has the word {error}, which the 1-grams lack. Build it again.") from None
        except (ValueError, IndexError):
            raise Refusal(
                f"{path}:{number} is no {length}-gram: {line[:60]!r}. It should hold a logarithm, the words, and "
                "perhaps a back-off. Copy or build the file again."
            ) from None
    values = np.maximum(np.frombuffer(numbers, np.float32), NEVER).reshape(-1, 2)
    if not np.isfinite(values).all():
        raise Refusal(f"{path} has a NaN or infinite weight among its {length}-grams. Build it again.")
    probabilities, backoffs = values.T
    return Order(np.frombuffer(grams, np.int32).reshape(-1, length), probabilities, backoffs), heading
