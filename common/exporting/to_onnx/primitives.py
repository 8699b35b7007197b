"""JAX's primitives as ONNX operators. A rule takes the graph, the equation and its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from onnx import helper

from common.exporting.to_onnx.graph import Graph, declared
from common.io.errors import Refusal
from common.ops.shapes import is_free

_ELEMENTWISE = {
    name: name.title() for name in ("add", "sub", "mul", "div", "pow", "max", "min", "and", "or", "xor", "not")
}
_ELEMENTWISE |= {name: name.title() for name in ("abs", "neg", "sign", "floor", "ceil", "sqrt", "exp", "log", "erf")}
_ELEMENTWISE |= {name: name.title() for name in ("sin", "cos", "tanh")}
_ELEMENTWISE |= {"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_ELEMENTWISE |= {"ge": "GreaterOrEqual", "stop_gradient": "Identity", "copy": "Identity", "name": "Identity"}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_CALLS = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_BEFORE_START = np.iinfo(np.int64).min


def translate(graph: Graph, traced: Any, inputs: Sequence[str], wanted: Sequence[bool] | None = None) -> list[str]:
    """The results of a jaxpr, or only those that are `wanted`. What they don't depend on is left out."""
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, map(graph.constant, getattr(traced, "consts", ())), strict=True)
    results = [result for n, result in enumerate(jaxpr.outvars) if wanted is None or wanted[n]]

    # Walk backwards from the results, to find the equations that they depend on.
    needed = {result for result in results if not isinstance(result, Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(one for one in equation.invars if not isinstance(one, Literal))
            equations.append(equation)

    def read(one: Any) -> str:
        dtype = one.aval.dtype
        return graph.constant(np.asarray(one.val, dtype)) if isinstance(one, Literal) else values[one]

    for equation in reversed(equations):
        name = equation.primitive.name
        arguments = list(map(read, equation.invars))
        used = [one in needed for one in equation.outvars]
        if name in _CALLS:
            outputs = translate(graph, equation.params.get("jaxpr") or equation.params["call_jaxpr"], arguments, used)
        elif name == "scan":
            outputs = _scan(graph, equation, arguments, used)
        elif name in ("split", "unstack"):
            outputs = _split(graph, equation, arguments[0], used)
        elif name in _RULES:
            outputs = [_RULES[name](graph, equation, *arguments)]
        else:
            raise _unsupported(name)
        values |= zip([one for one in equation.outvars if one in needed], outputs, strict=True)
    return list(map(read, results))


def _unsupported(what: str) -> Refusal:
    return Refusal(f"the model uses JAX's {what}, for which Keel has no ONNX form. Use --format=safetensors.")


def _scan(graph: Graph, equation: Any, arguments: list[str], used: list[bool]) -> list[str]:
    """A scan's arguments are its constants, its carry and the arrays that it scans over, in that order."""

    def count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        # JAX's versions record these counts differently, but what is scanned always loses an axis inside the body.
        return sum(variable.aval.ndim == array.ndim for variable, array in zip(outer, inner, strict=True))

    body = equation.params["jaxpr"]
    carried = count_unscanned(equation.outvars, body.out_avals)
    fixed = count_unscanned(equation.invars, body.in_avals) - carried
    is_over_layers = carried and not any(used[carried:]) and not equation.params["reverse"]
    if is_over_layers and not is_free(equation.params["length"]):
        carry = _unrolled(
            graph, equation, arguments[:fixed], arguments[fixed : fixed + carried], arguments[fixed + carried :]
        )
        return [name for name, kept in zip(carry, used, strict=False) if kept]

    inputs = [declared(graph.name("each"), array) for array in body.in_avals[fixed:]]
    wanted = [True] * carried + used[carried:]
    nodes: list[Any] = []
    with graph.adding_to(nodes):
        results = translate(graph, body, [*arguments[:fixed], *(one.name for one in inputs)], wanted)
        kinds = [kind for kind, kept in zip(body.out_avals, wanted, strict=True) if kept]
        outputs = [declared(graph.op("Identity", one), kind) for one, kind in zip(results, kinds, strict=True)]

    scanned = len(inputs) - carried
    if not scanned:
        raise _unsupported("scan over no array")
    direction = int(equation.params["reverse"])
    attributes = {"scan_input_directions": [direction] * scanned}
    if len(outputs) > carried:
        attributes["scan_output_directions"] = [direction] * (len(outputs) - carried)
    loop = helper.make_graph(nodes, graph.name("body"), inputs, outputs)
    names = graph.ops("Scan", arguments[fixed:], len(outputs), body=loop, num_scan_inputs=scanned, **attributes)
    return [name for name, kept in zip(names[:carried], used, strict=False) if kept] + names[carried:]


def _unrolled(graph: Graph, equation: Any, fixed: list[str], carry: list[str], stacks: list[str]) -> list[str]:
    """The last carry of a scan over stacked layers, each of which gets weights of its own."""
    wanted = [number < len(carry) for number in range(len(equation.outvars))]

    def row(stack: str, number: int) -> str:
        array = graph.known(stack)
        return graph.op("Gather", stack, graph.scalar(number)) if array is None else graph.derived(stack, array[number])

    for number in range(equation.params["length"]):
        rows = [row(stack, number) for stack in stacks]
        carry = translate(graph, equation.params["jaxpr"], [*fixed, *carry, *rows], wanted)
    return carry


def _split(graph: Graph, equation: Any, x: str, used: list[bool]) -> list[str]:
    sizes = equation.params.get("sizes") or [1] * len(used)
    parts = graph.ops("Split", [x, graph.sizes(sizes)], len(used), axis=equation.params["axis"])
    return [
        graph.reshape(part, one.aval.shape)
        for part, one, kept in zip(parts, equation.outvars, used, strict=True)
        if kept
    ]


def _result(equation: Any) -> Any:
    """The shape and dtype of the equation's result."""
    return equation.outvars[0].aval


def _broadcast(graph: Graph, equation: Any, x: str) -> str:
    shape = _result(equation).shape
    own = equation.invars[0].aval.shape
    sizes = dict(zip(equation.params["broadcast_dimensions"], own, strict=True))
    lined_up = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, lined_up)
    return x if lined_up == shape else graph.op("Expand", x, graph.sizes(shape))


def _reshape(graph: Graph, equation: Any, x: str) -> str:
    return graph.reshape(graph.transpose(x, equation.params.get("dimensions") or ()), _result(equation).shape)


def _iota(graph: Graph, equation: Any) -> str:
    result = _result(equation)
    axis = equation.params["dimension"]
    numbers = graph.cast(graph.op("Range", *map(graph.scalar, (0, result.shape[axis], 1))), result.dtype)
    lined_up = graph.reshape(numbers, [size if n == axis else 1 for n, size in enumerate(result.shape)])
    return graph.op("Expand", lined_up, graph.sizes(result.shape))


def _select(graph: Graph, equation: Any, which: str, *cases: str) -> str:
    if len(cases) != 2 or equation.invars[0].aval.dtype != bool:
        raise _unsupported("select_n by a number")
    if _result(equation).dtype == bool:  # onnxruntime has no Where for these.
        return graph.op("Or", graph.op("And", which, cases[1]), graph.op("And", graph.op("Not", which), cases[0]))
    return graph.op("Where", which, cases[1], cases[0])


def _reduce(graph: Graph, equation: Any, x: str) -> str:
    axes = graph.sizes(equation.params["axes"])
    return graph.op(_REDUCTIONS[equation.primitive.name], x, axes, keepdims=0, noop_with_empty_axes=1)


def _slice(graph: Graph, equation: Any, x: str) -> str:
    starts, ends, steps = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return graph.op("Slice", x, *map(graph.sizes, (starts, ends, range(len(starts)), steps or [1] * len(starts))))


def _dynamic_slice(graph: Graph, equation: Any, x: str, *starts: str) -> str:
    sizes = equation.params["slice_sizes"]
    first = graph.cast(graph.op("Concat", *(graph.reshape(start, [1]) for start in starts), axis=0), np.int64)
    return _window(graph, x, equation.invars[0].aval.shape, first, sizes)


def _window(graph: Graph, x: str, shape: Sequence[Any], first: str, sizes: Sequence[Any]) -> str:
    """The slice of x that starts at `first` and has `sizes`. As in JAX, it is moved inside x if need be."""
    last = graph.sizes([whole - size for whole, size in zip(shape, sizes, strict=True)])
    first = graph.op("Min", graph.op("Max", first, graph.sizes([0])), last)
    return graph.op("Slice", x, first, graph.op("Add", first, graph.sizes(sizes)))


def _gather(graph: Graph, equation: Any, x: str, indices: str) -> str:
    """The two kinds that indexing makes: one window, or whole slices along one axis."""
    layout = equation.params["dimension_numbers"]
    sizes = equation.params["slice_sizes"]
    shape, index_shape = (one.aval.shape for one in equation.invars)
    axes = layout.start_index_map
    indices = graph.cast(indices, np.int64)
    if len(index_shape) == 1:
        places = graph.sizes([axes.index(axis) if axis in axes else len(axes) for axis in range(len(shape))])
        first = graph.op("Gather", graph.op("Concat", indices, graph.sizes([0]), axis=0), places)
        return graph.reshape(_window(graph, x, shape, first, sizes), _result(equation).shape)
    axis = axes[0]
    spanned = len(index_shape) - 1
    around = (*range(axis), *range(axis + spanned, len(_result(equation).shape)))
    whole = tuple(sizes) == (*shape[:axis], 1, *shape[axis + 1 :])
    if not (whole and tuple(layout.collapsed_slice_dims) == tuple(axes) == (axis,) and layout.offset_dims == around):
        raise _unsupported("gather along several axes")
    indices = graph.op("Clip", graph.reshape(indices, index_shape[:-1]), graph.scalar(0), graph.scalar(shape[axis] - 1))
    return graph.op("Gather", x, indices, axis=axis)


def _reverse(graph: Graph, equation: Any, x: str) -> str:
    axes = equation.params["dimensions"]
    starts = [-1] * len(axes)
    ends = [_BEFORE_START] * len(axes)
    steps = [-1] * len(axes)
    return graph.op("Slice", x, *map(graph.sizes, (starts, ends, axes, steps)))


def _pad(graph: Graph, equation: Any, x: str, value: str) -> str:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise _unsupported("padding between elements")
    return graph.op("Pad", x, graph.sizes(before + after), value)


def _stack(graph: Graph, equation: Any, *parts: str) -> str:
    axis = equation.params["axis"]
    return graph.op("Concat", *(graph.op("Unsqueeze", part, graph.sizes([axis])) for part in parts), axis=axis)


def _dot(graph: Graph, equation: Any, left: str, right: str) -> str:
    """Any `dot_general`, as one batched MatMul."""
    summed, batched = equation.params["dimension_numbers"]

    def matrices(x: str, side: int) -> str:
        """(batch..., own, summed) for the left side, which is 0, and (batch..., summed, own) for the right."""
        shape = equation.invars[side].aval.shape
        own = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batched[side])]
        groups = [summed[side], own] if side else [own, summed[side]]
        sizes = [*(shape[axis] for axis in batched[side]), *(math.prod(shape[axis] for axis in g) for g in groups)]
        x = graph.cast(graph.transpose(x, [*batched[side], *groups[0], *groups[1]]), _result(equation).dtype)
        return graph.reshape(x, sizes)

    return graph.reshape(graph.op("MatMul", matrices(left, 0), matrices(right, 1)), _result(equation).shape)


def _convolve(graph: Graph, equation: Any, x: str, kernel: str) -> str:
    options = equation.params
    if set(options["lhs_dilation"]) != {1} or options["batch_group_count"] != 1:
        raise _unsupported("transposed convolution")
    x_order, kernel_order, result_order = options["dimension_numbers"]
    y = graph.op(
        "Conv",
        graph.transpose(x, x_order),
        graph.transpose(kernel, kernel_order),
        strides=options["window_strides"],
        pads=_margins(options["padding"]),
        dilations=options["rhs_dilation"],
        group=options["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(result_order).tolist())


def _max_pool(graph: Graph, equation: Any, x: str) -> str:
    window, strides, padding = (equation.params[name] for name in ("window_dimensions", "window_strides", "padding"))
    if len(window) != 4 or {window[0], window[3], *equation.params["window_dilation"]} != {1}:
        raise _unsupported("pooling of anything but (rows, height, width, channels)")
    shape = {"kernel_shape": window[1:3], "strides": strides[1:3], "pads": _margins(padding[1:3])}
    return graph.transpose(graph.op("MaxPool", graph.transpose(x, (0, 3, 1, 2)), **shape), (0, 2, 3, 1))


def _margins(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Padding in ONNX's order: before each axis, and then after each."""
    return [int(pair[side]) for side in (0, 1) for pair in padding]


_RULES: dict[str, Callable[..., str]] = {
    **dict.fromkeys(
        _ELEMENTWISE, lambda graph, equation, *inputs: graph.op(_ELEMENTWISE[equation.primitive.name], *inputs)
    ),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, equation, *parts: graph.op("Concat", *parts, axis=equation.params["dimension"]),
    "conv_general_dilated": _convolve,
    "convert_element_type": lambda graph, equation, x: graph.cast(x, _result(equation).dtype),
    "dim_as_value": lambda graph, equation: graph.cast(graph.scalar(equation.params["dim"]), _result(equation).dtype),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "integer_pow": lambda graph, equation, x: graph.op("Pow", x, graph.constant(np.float32(equation.params["y"]))),
    "iota": _iota,
    "ne": lambda graph, _, *inputs: graph.op("Not", graph.op("Equal", *inputs)),
    "pad": _pad,
    "reduce_window_max": _max_pool,
    "rem": lambda graph, _, *inputs: graph.op("Mod", *inputs, fmod=1),
    "reshape": _reshape,
    "rev": _reverse,
    "rsqrt": lambda graph, _, x: graph.op("Reciprocal", graph.op("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "square": lambda graph, _, x: graph.op("Mul", x, x),
    "squeeze": lambda graph, equation, x: graph.reshape(x, _result(equation).shape),
    "stack": _stack,
    "tile": lambda graph, equation, x: graph.op("Tile", x, graph.sizes(equation.params["reps"])),
    "transpose": lambda graph, equation, x: graph.transpose(x, equation.params["permutation"]),
}
