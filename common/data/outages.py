"""Data that goes missing during a run: waiting for it, as when a mount drops, and counting what stays broken."""

import time
from collections.abc import Callable, Iterable, Sequence

from common.data.findings import Finding, Findings
from common.io.console import log
from common.io.errors import BadFile, Refusal

_RETRY_SECONDS = 1.0


class DataLost(Refusal):
    """The run can't go on until its files can be read again."""


class Outage:
    """A wait for unreadable data, of at most `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._announced = False

    def announce(self, fault: BadFile) -> None:
        """Warns of the wait, the first time that it is called."""
        if self._seconds and not self._announced:
            log.warning(f"waiting up to {self._seconds:g} s for data that can't be read. {fault}")
        self._announced = True

    def wait(self) -> bool:
        """Sleeps until it is time to try again. Returns False once the time is up."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(left, _RETRY_SECONDS))
        return True

    def lost_training_data(self, faults: Sequence[BadFile], read: int) -> DataLost:
        return DataLost(
            f"of those just read, {len(faults):,} of {read:,} examples broke, and stayed so for {self._seconds:g} s.\n"
            f"  first: {faults[0]}\n"
            "  Check the disk or mount, then run the same command to go on from there. "
            "config.data.outage_seconds and config.data.max_unusable set these limits."
        )

    def lost_dev_data(self, faults: Sequence[BadFile]) -> DataLost:
        return DataLost(
            f"a dev example broke, and stayed so for {self._seconds:g} s. Only a whole set's scores are ranked.\n"
            f"  first: {faults[0]}\n"
            "  Put it back, then run the same command to go on from there. "
            "To go on without it, add --allow_config_change, which scores the best checkpoints again."
        )


class BrokenFiles:
    """Counts the training files that passed the check at the start, and have broken since."""

    def __init__(self, findings: Findings, max_unusable: float, on_finding: Callable[[], None] = lambda: None) -> None:
        """`on_finding()` is called when `accept_broken` has added to the findings."""
        self._findings = findings
        self._max_unusable = max_unusable
        self._on_finding = on_finding
        self._reported: set[str] = set()
        self._unreadable: set[str] = set()

    def has_unreported(self, faults: Iterable[BadFile]) -> bool:
        return any(str(fault) not in self._reported for fault in faults)

    def accept_broken(self, faults: list[BadFile]) -> None:
        """Records training files that the run goes on without, and stops it if there are too many."""
        if self.report_broken(faults):
            self._on_finding()
        self.limit_broken(faults)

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
        examples = self._findings.usable + self._findings.unlabelled
        if len(self._unreadable) > self._max_unusable * examples:
            raise DataLost(
                f"{len(self._unreadable):,} of {examples:,} examples broke during training.\n"
                f"  latest: {faults[-1]}\n"
                "  Check the disk or mount, then run the same command to go on from the last checkpoint. "
                "config.data.max_unusable sets this limit."
            )
