"""What a command, or the last stage of a run, has to show."""

from typing import Any, NamedTuple

from common.io.errors import DONE


class Outcome(NamedTuple):
    data: dict[str, Any]  # Printed with --json.
    text: str  # Printed without it.
    status: int = DONE
    error: str = ""  # Why the status is REFUSED, for a command that has a result to show as well.
