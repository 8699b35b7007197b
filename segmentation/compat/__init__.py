"""The released names of `segmentation` that have no new place, or whose signatures have changed."""

from common.config.declarations import Field, own_declarations

RULES = {
    name: field.limits
    for name, field in own_declarations("segmentation").items()
    if isinstance(field, Field) and field.limits
}
