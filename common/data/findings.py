"""What the data checks found, and whether training may go on."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from common.io.errors import Refusal

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # From a list, they would drive the terminal.


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    """A problem with one example."""

    file: str  # The audio, image or mask at fault; else the list.
    kind: str  # A few words that group findings in a count, such as "missing file".
    reason: str  # What is wrong with this one, with its values, and the fix.
    where: str = ""  # The list and line that named it, as "train.txt:12".

    def __str__(self) -> str:
        source = f" ({self.where})" if self.where and self.where != self.file else ""
        line = f"{self.file}{source}: {self.reason}"
        return _CONTROL.sub(lambda found: repr(found[0])[1:-1], line)


@dataclasses.dataclass
class Findings:
    """The outcome of checking a run's data. `to_json()` is what `check --json` prints."""

    usable: int = 0
    problems: list[Finding] = dataclasses.field(default_factory=list)  # Examples that are left out.
    warnings: list[Finding] = dataclasses.field(default_factory=list)  # Used all the same.
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # Hours, class shares and the like.
    refusals: list[str] = dataclasses.field(default_factory=list)  # Why training would not start.
    unlabelled: int = 0  # Examples with no labels that training reads, besides the `usable`.

    def limit_unusable(self, name: str, problems: list[Finding], total: int, limit: float) -> None:
        """Adds a refusal if over `limit` of the `total` examples of the set `name` are unusable, or all are.

        `problems` has one finding for each unusable example, and `limit` is a fraction.
        """
        if not problems or (len(problems) <= limit * total and len(problems) < total):
            return
        if len(problems) < total:
            enough = min(len(problems) / total + 0.01, 1)
            advice = (
                f"Mend or remove them. Training can also go on without them: --config.data.max_unusable={enough:.2f}."
            )
        else:
            advice = "Mend them and run again."
        headline = f"{len(problems):,} of {total:,} examples in {name} can't be used."
        self.refusals.append("\n".join([headline, *_by_kind(problems), f"  {advice}"]))

    def raise_refusal(self) -> None:
        if self.refusals:
            raise Refusal(self.refusals[0])

    def summary(self) -> list[str]:
        """A count for each kind of finding, with its first case."""
        lines = []
        for title, findings in ("Left out", self.problems), ("Warnings", self.warnings):
            if findings:
                lines += [f"{title}: {len(findings):,}", *_by_kind(findings)]
        return lines

    def to_json(self) -> dict[str, Any]:
        return {
            "usable": self.usable,
            "problems": [dataclasses.asdict(finding) for finding in self.problems],
            "warnings": [dataclasses.asdict(finding) for finding in self.warnings],
            "refusals": self.refusals,
            **self.facts,
        }


def _by_kind(findings: Iterable[Finding]) -> list[str]:
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.kind, []).append(finding)
    return [f"  {len(group):,} x {kind}; first: {group[0]}" for kind, group in groups.items()]
