"""The released names of `asr` that have no new place, or whose signatures have changed."""

from common.config.declarations import Field, model_families, own_declarations

RULES = {
    name: field.limits
    for declarations in (own_declarations("asr"), *model_families("asr").values())
    for name, field in declarations.items()
    if isinstance(field, Field) and field.limits
}
