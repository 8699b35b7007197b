"""Finds where a user's function or class was written, and hashes its source."""

import dis
import hashlib
import inspect
import site
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_KEEL = [Path(__file__).parents[2] / package for package in ("asr", "common", "configs", "segmentation")]
_LIBRARIES = [
    Path(folder) for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]


# A function keeps the text that it first had, since its file may be edited while the program runs.
_TEXTS: weakref.WeakKeyDictionary[FunctionType, bytes] = weakref.WeakKeyDictionary()


def is_keels(file: str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _KEEL)


def is_users(file: str) -> bool:
    """Whether it is neither Keel's nor an installed library's."""
    is_library = file.startswith("<frozen") or any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)
    return not (is_library or is_keels(file))


def import_name(code: Any) -> str:
    """`module:name` for what is in a package or a notebook, and `FILE.py:name` for what is in a script or a recipe."""
    file = _module_globals(code).get("__file__") or ""
    stands_alone = "." not in code.__module__ and file.endswith(".py") and Path(file).name != "__init__.py"
    source = Path(file).resolve() if stands_alone and is_users(file) else code.__module__
    return f"{source}:{code.__qualname__}"


def definition(code: Any) -> tuple[str, int]:
    """Its file and line. For a class, those of its first method."""
    for function in _functions(code):
        return function.__code__.co_filename, function.__code__.co_firstlineno
    return _module_globals(code).get("__file__") or code.__module__, 1


def last_line_in(error: BaseException, file: str) -> str:
    """As FILE:LINE, the deepest line of the user's own code that `error` came through, if it came through `file`."""
    frames = traceback.extract_tb(error.__traceback__)
    if file not in [frame.filename for frame in frames]:
        return ""
    own = [frame for frame in frames if frame.filename == file or (is_users(frame.filename) and frame.line)]
    return f"{own[-1].filename}:{own[-1].lineno}"


def source_hash(code: Any) -> str:
    """It takes in the user's other functions that `code` names, and the constants and arrays that they read.

    Lists, dictionaries and other objects are left out, since they may change as a program runs.
    """
    return hashlib.sha256(b"\0".join(_parts(code, {id(code)}))).hexdigest()


def _parts(code: Any, seen: set[int]) -> Iterator[bytes]:
    used = {}
    if isinstance(code, type):
        yield repr([base.__name__ for base in code.__bases__]).encode()
        used = {name: value for name, value in vars(code).items() if not name.startswith("_")}
        used |= {base.__name__: base for base in code.__bases__}
    for function in _functions(code):
        seen.add(id(function))
        yield _text(function)
        if is_users(function.__code__.co_filename):
            used |= _read_by(function)
    for name, value in sorted(used.items()):
        if _is_constant(value):
            yield f"{name}={value!r}".encode()
        elif hasattr(value, "tobytes") and not callable(value):
            yield value.tobytes()
        elif id(value) not in seen and any(is_users(one.__code__.co_filename) for one in _functions(value)):
            seen.add(id(value))
            yield from _parts(value, seen)


def _functions(code: Any) -> list[FunctionType]:
    """Itself, or the methods that a class defines."""
    members = list(vars(code).values()) if isinstance(code, type) else [code]
    members = [member.fget if isinstance(member, property) else member for member in members]
    unwrapped = [inspect.unwrap(member) for member in members if callable(member) or isinstance(member, classmethod)]
    return [member for member in unwrapped if isinstance(member, FunctionType)]


def _text(function: FunctionType) -> bytes:
    if function not in _TEXTS:
        _TEXTS[function] = inspect.getsource(function).encode() if _is_in_its_file(function) else _bytecode(function)
    return _TEXTS[function]


def _is_in_its_file(function: FunctionType) -> bool:
    """False for one that was typed at a prompt, or whose file has been edited since it was imported."""
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        if not is_users(code.co_filename):
            return True
        return code in _blocks(compile("".join(lines), code.co_filename, "exec", dont_inherit=True))
    except (OSError, SyntaxError, ValueError):
        return False


def _bytecode(function: FunctionType) -> bytes:
    blocks = list(_blocks(function.__code__))
    constants = [value for block in blocks for value in block.co_consts if _is_constant(value)]
    return repr([constants, [(block.co_code, block.co_names) for block in blocks]]).encode()


def _read_by(function: FunctionType) -> dict[str, Any]:
    """The globals that it names, what it closes over, and its parameters' defaults."""
    blocks = list(_blocks(function.__code__))
    loaded = {one.argval for block in blocks for one in dis.get_instructions(block) if one.opname == "LOAD_GLOBAL"}
    attributes = {name for block in blocks for name in block.co_names if not name.startswith("__")}
    read = {name: value for name, value in function.__globals__.items() if name in loaded & attributes}
    for module in [value for value in read.values() if isinstance(value, ModuleType)]:
        read |= _members(module, attributes)
    read |= {name: one.default for name, one in inspect.signature(function).parameters.items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            read[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return {f"{function.__name__}.{name}": value for name, value in read.items()}


def _members(module: ModuleType, names: set[str]) -> dict[str, Any]:
    """Those with these `names` of a user's module, and of its submodules."""
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    if not (file and is_users(file)):
        return {}
    members = {f"{module.__name__}.{name}": value for name, value in vars(module).items() if name in names}
    for name, value in list(members.items()):
        if isinstance(value, ModuleType) and value.__name__ == name:
            members |= _members(value, names)
    return members


def _blocks(block: CodeType) -> Iterator[CodeType]:
    yield block
    for constant in block.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, bool | int | float | str | bytes)


def _module_globals(code: Any) -> dict[str, Any]:
    """A recipe is in no `sys.modules`, but it is running when it calls `use`."""
    candidates = [function.__globals__ for function in _functions(code)]
    candidates += [frame.f_globals for frame, _ in traceback.walk_stack(None)]
    candidates += [vars(sys.modules[code.__module__])] if code.__module__ in sys.modules else []
    return next((names for names in candidates if names.get("__name__") == code.__module__), {})
