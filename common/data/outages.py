"""Waiting for data that has gone, as when a mount drops for a moment."""

import time
from collections.abc import Sequence

from common.io.console import log
from common.io.errors import BadFile, Refusal

_RETRY_SECONDS = 1.0


class DataLost(Refusal):
    """The run can't go on until its files can be read again."""


class Outage:
    """One wait, of at most `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._announced = False

    def announce(self, fault: BadFile) -> None:
        """Tells the user, once."""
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
