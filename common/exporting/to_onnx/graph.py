"""An ONNX graph under construction. Values are referred to by their names.

A constant that is cast, reshaped or transposed is another constant. So a weight feeds its operator directly, where a
quantiser can find it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from common.ops.shapes import evaluate, is_free

_UNNAMED = "constant"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._outermost = self.nodes  # `nodes` is another list while a loop's body is built.
        self._numbers = itertools.count()
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._sizes: dict[str, str] = {}  # By their text: values of shape (1,).
        self._read: set[str] = set()  # The values that some node takes as input.

    def name(self, kind: str) -> str:
        """A name that no other value has."""
        return f"{kind}_{next(self._numbers)}"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds an operator with one output, and returns that."""
        return self.ops(kind, inputs, 1, **attributes)[0]

    def ops(self, kind: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        """Adds an operator with this many `outputs`, and returns them."""
        names = [self.name(kind) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        self._read.update(inputs)
        return names

    def constant(self, array: Any, name: str = "") -> str:
        name = name or self.name(_UNNAMED)
        self._constants[name] = np.asarray(array)
        return name

    def known(self, value: str) -> np.ndarray | None:
        """The array, if the value is a constant."""
        return self._constants.get(value)

    def derived(self, value: str, array: np.ndarray) -> str:
        """A constant that was made from the constant `value`, and is named after it."""
        return self.constant(array, self.name(value))

    def cast(self, value: str, dtype: Any) -> str:
        if value in self._constants:
            array = self._constants[value]
            return value if array.dtype == dtype else self.derived(value, array.astype(dtype))
        return self.op("Cast", value, to=_element_type(dtype))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector of int64, some of which may be free."""
        if not is_free(*sizes):
            return self.constant(np.array(sizes, np.int64))
        with self.adding_to(self._outermost):  # So that every loop's body can use them.
            return self.op("Concat", *map(self._size, sizes), axis=0)

    def scalar(self, size: Any) -> str:
        return self.op("Squeeze", self.sizes([size]))

    def reshape(self, value: str, shape: Sequence[Any]) -> str:
        if value in self._constants and not is_free(*shape):
            array = self._constants[value]
            return value if array.shape == tuple(shape) else self.derived(value, array.reshape(shape))
        return self.op("Reshape", value, self.sizes(shape), allowzero=1)

    def transpose(self, value: str, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return value
        if value in self._constants:
            return self.derived(value, self._constants[value].transpose(order))
        return self.op("Transpose", value, perm=list(map(int, order)))

    def output(self, value: str, name: str) -> None:
        """Gives a result the name that users know it by."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self._read.add(value)

    def add_input(self, name: str, array: Any) -> None:
        """Declares an input, whose free sizes can be used from then on."""
        shape = [str(size) if is_free(size) else size for size in array.shape]
        self._inputs.append(helper.make_tensor_value_info(name, _element_type(array.dtype), shape))
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size not in self._sizes:
                self._sizes[size] = self.op("Shape", name, start=axis, end=axis + 1)

    def add_rounded_size(self, name: str, source: str, steps: Sequence[int], unit: int) -> None:
        """Defines the size `name`: the first of `steps` that is at least the size `source`, over `unit`."""
        below = self.cast(self.op("Less", self.sizes(steps), self._sizes[source]), np.int64)
        self._sizes[name] = self.op("Gather", self.sizes([step // unit for step in steps]), self.op("ReduceSum", below))

    @contextlib.contextmanager
    def adding_to(self, nodes: list[onnx.NodeProto]) -> Iterator[None]:
        """Within the block, new operators go into `nodes`."""
        before = self.nodes
        self.nodes = nodes
        yield
        self.nodes = before

    def finish(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        """The finished graph, without the constants that nothing reads."""
        used = [numpy_helper.from_array(array, name) for name, array in self._constants.items() if name in self._read]
        return helper.make_graph(self.nodes, "keel", self._inputs, outputs, used)

    def _size(self, size: Any) -> str:
        """A value of shape (1,) that computes `size` from the inputs' shapes."""

        def floordiv(top: str, bottom: str) -> str:  # ONNX's own rounds towards zero.
            return self.op("Div", self.op("Sub", top, self.op("Mod", top, bottom)), bottom)

        if str(size) not in self._sizes:
            names = "add", "sub", "mul", "pow", "mod", "max", "min"
            plain = {name: functools.partial(self.op, name.title()) for name in names}
            functions = plain | {"floordiv": floordiv}
            self._sizes[str(size)] = evaluate(size, self._sizes.__getitem__, lambda n: self.sizes([n]), functions)
        return self._sizes[str(size)]


def weights_in(graph: onnx.GraphProto) -> set[str]:
    """The constants that come from the model's weights. The others are fixed, such as a filter bank."""
    return {tensor.name for tensor in graph.initializer if not tensor.name.startswith(f"{_UNNAMED}_")}


def declared(name: str, array: Any) -> onnx.ValueInfoProto:
    """A value of the type and rank of `array`."""
    return helper.make_tensor_value_info(name, _element_type(array.dtype), [None] * len(array.shape))


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
