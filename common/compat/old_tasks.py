"""A released Task was any object with the right members, some of them optional. Now it derives from `Task`."""

from collections.abc import Callable
from typing import Any

from common.cli import launch
from common.reporting.markup import Html
from common.task import Task
from common.training import trainer


class _TrustedGallery:
    """An old task's gallery. Any string that it draws is markup, since joining the released `Html` gave a plain one."""

    def __init__(self, old: Any) -> None:
        self._old = old

    def __getattr__(self, name: str) -> Any:
        return getattr(self._old, name)

    def draw(self, *example: Any) -> Html:
        return Html(self._old.draw(*example))


class _WithDefaults(Task):
    """An old task's own members, and the defaults of `Task` for those that it lacks."""

    def __init__(self, old: Any) -> None:
        self._old = old

    def __getattribute__(self, name: str) -> Any:
        old = super().__getattribute__("_old")
        if name == "gallery" and getattr(old, name, None):
            return _TrustedGallery(old.gallery)
        if not name.startswith("__") and hasattr(old, name):
            return getattr(old, name)
        return super().__getattribute__(name)


def adapted(task: Any) -> Task:
    return task if isinstance(task, Task) else _WithDefaults(task)


def adapting(make_task: Callable[..., Any]) -> Callable[..., Task]:
    return lambda config, index: adapted(make_task(config, index))


def train(values: Any, configure: Any, make_task: Any, epilogue: Any = None) -> Any:
    return launch.train(values, configure, adapting(make_task), epilogue)


class Trainer(trainer.Trainer):
    def __init__(self, task: Any, config: Any, hardware: Any, workdir: Any) -> None:
        super().__init__(adapted(task), config, hardware, workdir)
