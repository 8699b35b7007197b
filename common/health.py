"""Watches a run for the faults that no check before step 1 can find."""

from collections.abc import Iterable

from common.console import log
from common.errors import BadFile, Refusal
from common.findings import Finding, Findings
from common.task import Plan


class Health:
    def __init__(self, findings: Findings, max_unusable: float, max_skipped_steps: int) -> None:
        self._findings, self._max_unusable, self._max_skipped = findings, max_unusable, max_skipped_steps
        self._reported: set[str] = set()
        self._unreadable: set[str] = set()
        self._skipped = self._collapsed = 0

    def report_broken(self, faults: Iterable[BadFile]) -> bool:
        """Adds files that broke since the check to the findings. Returns whether any is new."""
        before = len(self._reported)
        for fault in faults:
            if str(fault) not in self._reported:
                self._reported.add(str(fault))
                self._findings.problems.append(Finding(fault.file, "broke during training", fault.reason))
                log.warning(f"{fault} It passed the check at the start, and now counts for nothing.")
        return len(self._reported) > before

    def limit_broken(self, faults: list[BadFile]) -> None:
        """Stops the run once too many training examples can't be read."""
        self._unreadable.update(map(str, faults))
        examples = self._findings.usable + self._findings.facts.get("unpaired_clips", 0)
        if len(self._unreadable) > self._max_unusable * examples:
            raise Refusal(
                f"{len(self._unreadable):,} of {examples:,} examples broke during training.\n"
                f"  latest: {faults[-1]}\n"
                "  Check the disk or mount, then run the same command to go on from the last checkpoint. "
                "config.data.max_unusable sets this limit."
            )

    def observe_step(self, step: int, applied: bool, plan: Plan) -> None:
        self._skipped = 0 if applied else self._skipped + 1
        if not applied:
            files = ", ".join(item.file for item in plan.items)
            log.warning(f"step {step:,} was not applied: its loss or gradient is not finite. Examples: {files}")
        if self._skipped >= self._max_skipped:
            raise Refusal(
                f"{self._skipped} steps in a row were not finite, up to step {step:,}. Saved checkpoints are intact.\n"
                "  The run has most likely diverged. Lower --learning_rate, or try --config.precision=float32."
            )

    @property
    def diverging(self) -> bool:
        """Whether the latest step was not finite, so that the weights may be beyond use."""
        return self._skipped > 0

    def observe_evaluation(self, collapse: str, last: bool) -> None:
        """One collapsed evaluation is normal early on. Two in a row, or the last, are explained."""
        self._collapsed = self._collapsed + 1 if collapse else 0
        if collapse and (last or self._collapsed == 2):
            log.warning(collapse)
