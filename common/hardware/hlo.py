"""Counts the kernels that one run of an optimised GPU module launches."""

import collections
import functools
import re

_HEADER = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.-]+ = .*? (?P<opcode>[\w-]+)\(")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CALLED = re.compile(r"\b(?:body|to_apply|branch_computations)=(\{[^}]*\}|%?[\w.-]+)")

# These only name memory, or put other instructions in order.
_NO_KERNEL = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
    "partition-id",
)


def launches(module: str) -> int:
    """The number of kernel launches in the HLO text `module`.

    A loop's body counts for each iteration, or once if the data decides how many. A conditional counts as its longest
    branch.
    """
    instructions: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    entry = ""
    current = ""
    for line in module.splitlines():
        header = _HEADER.match(line)
        instruction = _INSTRUCTION.match(line)
        if header:
            current = header["name"]
            if header["entry"]:
                entry = current
        elif instruction:
            instructions[current].append((instruction["opcode"], line))

    @functools.cache
    def of_computation(name: str) -> int:
        return sum(of_instruction(opcode, line) for opcode, line in instructions[name])

    def of_instruction(opcode: str, line: str) -> int:
        if opcode not in ("while", "call", "conditional"):
            return 0 if opcode in _NO_KERNEL else 1
        called = re.findall(r"[\w.-]+", _CALLED.findall(line)[0])
        trips = _TRIPS.search(line)
        return max(map(of_computation, called)) * (int(trips[1]) if trips else 1)

    return of_computation(entry)
