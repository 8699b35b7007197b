"""What `segmentation.evaluate` prints."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

from common.cli.command import Outcome
from common.io.console import count, log

if TYPE_CHECKING:
    from segmentation.inference.scores import Scores

_COLUMNS = {
    "IoU": "iou",
    "iIoU": "iiou",
    "precision": "precision",
    "recall": "recall",
    "Dice": "dice",
    "boundary": "boundary_iou",
    "threshold": "thresholds",
}
_COLUMN_WIDTH = 11


def scored(facts: Mapping[str, Any], scores: "Scores", worst: int, notes: Sequence[str] = ()) -> Outcome:
    """`facts` start the JSON. It lists the `worst` images."""
    for problem in scores.findings.problems:
        log.warning(f"{problem} It is not in the score.")
    wrong = [{"file": one["file"], "error": one["error"]} for one in scores.examples if one["error"]]
    wrong.sort(key=lambda one: -one["error"])
    data = {**facts, **scores.metrics, "problems": scores.findings.to_json()["problems"], "worst": wrong[:worst]}
    headline = f"mIoU {data['miou']:.2%}, pixel accuracy {data['pixel_accuracy']:.2%}"
    lines = [
        *_table(data, "class", prefix=""),
        *_table(data, "category", prefix="category_"),
        *_mistakes(data),
        *notes,
        f"{headline} on {count(data['images'], 'image')}",
    ]
    return Outcome(data, "\n".join(lines))


def unscored(facts: Mapping[str, Any], submitted: int, note: str) -> Outcome:
    """For the submission of a split with no labels."""
    no_scores: dict[str, Any] = {"miou": None, "iou": {}, "pixel_accuracy": None}
    data = {**facts, "submitted": submitted, **no_scores, "images": submitted}
    return Outcome(data, f"{note}. The split has no labels, so it has no scores.")


def _table(metrics: Mapping[str, Any], title: str, prefix: str) -> list[str]:
    """A line for each class or category, if the metrics have them."""
    columns = {heading: key for heading, key in _COLUMNS.items() if prefix + key in metrics}
    if not columns:
        return []
    rows = [[title, *columns]]
    for name in metrics[f"{prefix}iou"]:
        rows.append([name, *(_percent(metrics[prefix + key].get(name)) for key in columns.values())])
    rows.append(["mean", *(_percent(metrics.get(f"{prefix}m{key}")) for key in columns.values())])
    width = max(cell_len(row[0]) for row in rows)  # A Chinese letter takes two columns.
    lines = [set_cell_size(name, width) + "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells) for name, *cells in rows]
    return [*lines, ""]


def _percent(score: float | None) -> str:
    return "-" if score is None else f"{score:.2%}"


def _mistakes(data: Mapping[str, Any]) -> list[str]:
    lines = []
    if data["confusions"]:
        lines.append("Commonest confusions:")
        for one in data["confusions"]:
            lines.append("  {true} taken for {predicted}: {pixels:,} pixels, {share:.1%} of it".format(**one))
        lines.append("")
    if data["worst"]:
        lines.append("Worst images, by their wrong pixels:")
        lines += [f"  {one['error']:6.1%}  {one['file']}" for one in data["worst"]]
        lines.append("")
    return lines
