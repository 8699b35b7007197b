"""Programs written against a release keep working.

released_surface.txt lists each module of 6178b23, and under it its public names, its functions' parameters and its
flags. `name=` is a parameter with a default.
"""

import functools
import importlib
import inspect
from pathlib import Path


def released():
    module = None
    for line in (Path(__file__).parent / "released_surface.txt").read_text().splitlines():
        if line.startswith(" "):
            yield module, line.strip()
        else:
            module = importlib.import_module(line)


def check(module, entry):
    if entry.startswith("--"):
        return module.FLAGS[entry.removeprefix("--")]
    name, called, parameters = entry.removesuffix(")").partition("(")
    value = functools.reduce(getattr, name.split("."), module)
    if not called:
        return value
    signature = inspect.signature(value)
    positional, _, named = (part.replace(",", " ").split() for part in parameters.partition("*"))
    every = {one.removesuffix("="): None for one in positional + named}
    signature.bind(**every)
    signature.bind(**{one: None for one in positional + named if not one.endswith("=")})
    assert list(signature.parameters)[: len(positional)] == list(every)[: len(positional)]
    return value


def test_every_released_name_parameter_and_flag_is_still_there():
    broken = []
    entries = list(released())
    for module, entry in entries:
        try:
            check(module, entry)
        except (AttributeError, KeyError, TypeError, AssertionError) as error:
            broken.append(f"{module.__name__}: {entry}: {error!r}")
    assert len(entries) > 1000
    assert not broken, "\n".join(broken)
