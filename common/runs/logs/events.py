"""The two kinds of TensorBoard record that Keel writes, as bytes.

tensorboardX would import PyTorch wherever that is installed, which costs seconds and hundreds of megabytes,
and its writer's thread dies on a full disk and then blocks the loop for good. The tests read these with it.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c
import numpy as np


def opening(step: int) -> bytes:
    """The file's version, and a restart: TensorBoard forgets earlier files' events from `step` on."""
    return _event(0, _nested(3, b"brain.Event:2")) + _event(step, _nested(7, b"\x08\x01"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """One record of scalar summaries, by tag."""
    with np.errstate(over="ignore"):
        each = [_nested(1, tag.encode()) + b"\x15" + np.array(value, "<f4").tobytes() for tag, value in values.items()]
    return _event(step, _nested(5, b"".join(_nested(1, value) for value in each)))


def _event(step: int, field: bytes) -> bytes:
    """An Event protocol buffer in the TFRecord framing: its length and its bytes, each with a checksum."""
    event = struct.pack("<cdc", b"\x09", time.time(), b"\x10") + _varint(step) + field
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _nested(number: int, contents: bytes) -> bytes:
    """A length-delimited field of a protocol buffer."""
    return _varint(number << 3 | 2) + _varint(len(contents)) + contents


def _varint(number: int) -> bytes:
    """Seven bits to a byte, lowest first. The top bit says that more follow."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
