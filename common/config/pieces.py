"""`use`: how a function or a class of one's own enters a config, and how Keel calls it."""

import contextlib
import copy
import functools
import inspect
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from common.config import sources
from common.io.errors import Refusal, choose, is_out_of_memory, suggest

# The classes given to `use` in this process, by (name, hash). A notebook's can be found in no other way.
_CLASSES: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


class Piece(str):
    """A function or a class, with its arguments, which are also its attributes.

    As text it is its name, `FILE.py:name` or `module:name`, so it can stand wherever a config has a name.
    """

    arguments: dict[str, Any]
    sha256: str  # Of its source.
    code: Any  # None if it was read from a config.json, and this process has not met it.

    def __new__(cls, name: str, arguments: Mapping[str, Any], sha256: str, code: Any = None) -> Self:
        piece = super().__new__(cls, name)
        vars(piece).update(arguments=dict(arguments), sha256=sha256, code=code)
        return piece

    def __call__(self, *inputs: Any, **offered: Any) -> Any:
        """Calls it with `inputs`, its own arguments, and those of `offered` that it has parameters for.

        Whatever goes wrong in it becomes a refusal that names the user's line.
        """
        options = {name: value for name, value in offered.items() if self.takes(name)} | self.arguments
        try:
            self._signature.bind(*inputs, **options)
        except TypeError as error:
            also = f", and if it asks for them {', '.join(offered)}" if offered else ""
            raise self.mistake(
                f"can't be called: {error}. Keel passes {len(inputs)} by position{also}. Give any others to `use`."
            ) from error
        with blaming([self]):
            return self.code(*inputs, **options)

    def takes(self, name: str) -> bool:
        parameters = self._signature.parameters
        return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return self._signature.parameters

    def mistake(self, what: str) -> Refusal:
        """To raise. `what` follows its file, line and name."""
        where = "{}:{}: ".format(*sources.definition(self.code)) if self.code else ""
        return Refusal(f"{where}{self.short_name} {what}")

    @property
    def short_name(self) -> str:
        return self.rpartition(":")[2].rpartition(".")[2]

    @property
    def defaults(self) -> dict[str, Any]:
        """Of the parameters that a flag can set."""
        parameters = self._signature.parameters.values() if self.code else ()
        return {one.name: one.default for one in parameters if isinstance(one.default, int | float | str | tuple)}

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Piece":
        return Piece(self, arguments, self.sha256, self.code)

    def to_json(self) -> dict[str, Any]:
        return {"use": self[:], "arguments": json.loads(_encode(self.arguments)), "sha256": self.sha256}

    @staticmethod
    def is_record(value: Any) -> bool:
        kinds = {"use": str, "arguments": dict, "sha256": str}
        return isinstance(value, dict) and all(isinstance(value.get(key), kind) for key, kind in kinds.items())

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        known = _CLASSES.get((record["use"], record["sha256"]))
        return cls(record["use"], _with_tuples(record["arguments"]), record["sha256"], known)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        if self.code is None:
            raise Refusal(f"{self} is only the record of a piece. Put it in the config again with `use`.")
        if isinstance(self.code, type):  # NNX's metaclass hides the constructor's.
            return inspect.signature(functools.partial(inspect.getattr_static(self.code, "__init__"), None))
        return inspect.signature(self.code)

    def __getattr__(self, name: str) -> Any:
        if name not in self.arguments:
            raise AttributeError(f"{self.short_name} was given no argument {name!r}.")
        return self.arguments[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.arguments and not self.takes(name) and name != "weight":
            raise AttributeError(f"{self.short_name} has no parameter {name!r}. {suggest(name, self.arguments)}")
        self.arguments[name] = value

    def __str__(self) -> str:
        return self  # A ConfigDict calls `str` on whatever replaces a name.

    def __repr__(self) -> str:
        return f"use({', '.join([self.short_name, *(f'{name}={value!r}' for name, value in self.arguments.items())])})"

    def __reduce__(self) -> tuple:
        return Piece, (self[:], self.arguments, self.sha256, self.code)

    def __deepcopy__(self, _: dict) -> "Piece":
        return self.with_arguments(copy.deepcopy(self.arguments))


def use(code: Callable[..., Any], /, **arguments: Any) -> Piece:
    """Names a function or a class in a config: a loss term, a transform, an optimiser, a model, a head or a tokeniser.

    `arguments` are passed to it by name. They are recorded in config.json, so each must be plain data.
    """
    if isinstance(code, Piece):
        return code.with_arguments(code.arguments | arguments)
    if isinstance(code, functools.partial) and not code.args:
        return use(code.func, **code.keywords | arguments)
    if not (isinstance(code, type) or inspect.isfunction(inspect.unwrap(code))):
        raise Refusal(f"`use` takes a function or a class, not {code!r}. Give its settings to `use` as arguments.")
    piece = Piece(sources.import_name(code), arguments, sources.source_hash(code), code)
    require_recordable(piece)
    if isinstance(code, type):
        _CLASSES[piece[:], piece.sha256] = code
    return piece


def shown(name: str) -> str:
    """A name from a config, for a message: a piece's is without its file."""
    return name.short_name if isinstance(name, Piece) else name


def require_recordable(piece: Piece) -> None:
    for name, value in piece.arguments.items():
        if _holds_piece(value):
            raise piece.mistake(f"is given another piece in {name}. Call that function from inside it instead.")
        try:
            _encode(value)
        except (TypeError, ValueError) as error:
            raise piece.mistake(
                f"is given {name}={value!r:.60}, which config.json can't record. "
                "Pass numbers, text, or lists of them, and make the object inside it."
            ) from error


def chosen(table: Mapping[str, Any], name: str, field: str, **arguments: Any) -> Piece:
    """The piece that a config's `field` holds: the user's own, or the entry of `table` that it names."""
    return name if isinstance(name, Piece) else use(choose(table, name, field), **arguments)


@contextlib.contextmanager
def blaming(pieces: Iterable[Piece]) -> Iterator[None]:
    """Turns an error that came through the file of one of `pieces` into a refusal that names the user's line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal) or is_out_of_memory(error):
            raise
        for file in (sources.definition(piece.code)[0] for piece in pieces if piece.code):
            where = "" if sources.is_keels(file) else sources.last_line_in(error, file)
            if where:
                cause = str(error).strip().partition("\n")[0]
                raise Refusal(f"{where}: {type(error).__name__}: {cause}") from error
        raise


def _holds_piece(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_holds_piece, value)) if isinstance(value, list | tuple) else isinstance(value, Piece)


def _encode(value: Any) -> str:
    def as_list(array: Any) -> Any:
        if callable(array) or not hasattr(array, "tolist"):
            raise TypeError(array)
        return array.tolist()

    return json.dumps(value, default=as_list)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
