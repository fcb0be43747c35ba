"""What a program of the tensor IR means, in NumPy. It is the kernels' oracle."""

import numpy as np
import onnx
from onnx import helper

from ortweld import _native

FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "exp": np.exp,
    "relu": lambda x: np.maximum(x, 0),
    "select": np.where,
}


def numpy_type(step):
    return helper.tensor_dtype_to_np_dtype(step.dtype)


def constant(step):
    dtype = numpy_type(step)
    wide = np.dtype(np.float32) if dtype.itemsize < 4 and dtype.kind != "b" else dtype
    return np.array(step.bits, f"u{wide.itemsize}").view(wide).astype(dtype)


def reduce(x, fold, axes):
    if not axes:
        return getattr(np, fold)(x)
    (axis,) = axes
    start = {"max": -np.inf, "min": np.inf}.get(fold, 0)
    total = getattr(np, fold.replace("mean", "sum"))(x, axis, keepdims=True, initial=start)
    return total / max(x.shape[axis], 1) if fold == "mean" else total


def scatter(mode, start, updates, index, *others):
    result = start.copy()
    if start.size == 0 and len(start) > 0:
        return result
    rows = np.broadcast_to(index, len(updates)) if updates.ndim else index
    if mode.reset:
        value = others[0].reshape(())
        result[rows] = value if mode.reset == "none" else FUNCTIONS[mode.reset](result[rows], value)
    FUNCTIONS[mode.reduction].at(result, rows, updates)
    if not mode.divides:
        return result
    counts = np.zeros(len(result))
    np.add.at(counts, index if mode.counts_index else rows, 1)
    return (result.T / np.maximum(counts, 1).astype(result.dtype)).T


def with_leading_axes(index):
    return (*np.indices(index.shape)[:-1], index)


def scatter_along(mode, axis, start, updates, index, *others):
    leading, row = start.shape[: axis + 1], start.shape[axis + 1 :]
    numbers = np.arange(np.prod(leading)).reshape(leading)[with_leading_axes(index)]
    rows = start.reshape(np.prod(leading), *row)
    updates = updates.reshape(index.size, *row) if updates.ndim else updates
    return scatter(mode, rows, updates, numbers.ravel(), *others).reshape(start.shape)


def convolve(image, kernel, numbers):
    strides, dilations, before, after = np.reshape(numbers, (4, -1))
    axes = range(2, image.ndim)
    padded = np.pad(image, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    spans = (np.array(kernel.shape[2:]) - 1) * dilations + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(spans), tuple(axes))
    windows = windows[(..., *(slice(None, None, k) for k in (*strides, *dilations)))]
    taps = [1, *range(image.ndim, windows.ndim)]
    return np.moveaxis(np.tensordot(windows, kernel, (taps, [1, *axes])), -1, 1)


def compute(step, operands, shape):
    match step.name:
        case "const":
            return constant(step)
        case "cast":
            return operands[0]
        case "reshape" | "unsqueeze":
            return operands[0].reshape(shape)
        case "broadcast":
            return np.broadcast_to(operands[0], shape)
        case "transpose":
            return operands[0].transpose(step.axes)
        case "slice":
            start, count, stride = step.range
            return operands[0].take(start + stride * np.arange(count), step.axes[0])
        case "concat":
            return np.concatenate(operands, *step.axes or [-1])
        case "gather" if step.axes:
            return operands[0][with_leading_axes(operands[1])]
        case "scatter" if step.axes:
            return scatter_along(step.scatter, step.axes[0], *operands)
        case "gather":
            return operands[0][operands[1]]
        case "scatter":
            return scatter(step.scatter, *operands)
        case "reduce":
            return reduce(operands[0], step.fold, step.axes)
        case "dot" if len(operands) == 3:
            rows, matrices = (x.astype(np.float64) for x in operands[:2])
            return (rows[..., None, :] @ matrices[operands[2]])[..., 0, :]
        case "dot":
            return operands[0].astype(np.float64) @ operands[1].astype(np.float64)
        case "crop":
            return operands[0][..., slice(*step.numbers)]
        case "softmax":
            weights = np.exp(operands[0] - operands[0].max(-1, keepdims=True, initial=-np.inf))
            return weights / weights.sum(-1, keepdims=True)
        case "conv":
            return convolve(*(x.astype(np.float64) for x in operands), step.numbers)
        case "if":
            return operands[1] if operands[0].item() else operands[2]
    return FUNCTIONS[step.name](*operands)


def evaluate(program, inputs, shapes):
    """`inputs` has an array for each `input`, and `shapes` what each value should have.

    Only a reshape or a broadcast needs its shape, so the others may be None.
    """
    given, values = iter(inputs), []
    for step, shape in zip(program.instructions, shapes, strict=True):
        if step.name == "input":
            values.append(next(given))
        elif step.name == "sizes":
            values.append(None)
        else:
            result = compute(step, [values[k] for k in step.operands], shape)
            values.append(np.asarray(result).astype(numpy_type(step)))
            assert shape is None or values[-1].shape == tuple(shape)
    return [values[k] for k in program.outputs]


def evaluate_scan(program, inputs, count, shapes):
    """For at least one iteration. `shapes` has those of reshapes and broadcasts, by number."""
    steps, states, stacks = program.instructions, {}, {}
    for iteration in range(count):
        if not all(states[k] for k in states if "while" in steps[k].flags):
            break
        given, values = iter(inputs), []
        for number, step in enumerate(steps):
            operands = [values[k] for k in step.operands]
            match step.name:
                case "input":
                    result = next(given)
                case "sizes" | "scan":
                    result = iteration
                case "state":
                    result = states.get(number, operands[1])
                case "item":
                    skipped, stride = step.numbers
                    entry = skipped + iteration * abs(stride)
                    result = operands[1].take(~entry if stride < 0 else entry, *step.axes)
                case "last":
                    result = states[step.operands[0]] = operands[1]
                case "stack":
                    entries = stacks.setdefault(number, [])
                    entries.insert(0 if "reverse" in step.flags else iteration, operands[1])
                    result = np.stack(entries, *step.axes)
                case _:
                    result = compute(step, operands, shapes.get(number))
            values.append(np.asarray(result).astype(numpy_type(step)))
    return [values[k] for k in program.outputs]


def program_of(*lines):
    """Numbers the instructions. The last line names the outputs."""
    body = (f"%{k} = {line}" for k, line in enumerate(lines[:-1]))
    return _native.Program.parse("\n".join(["ortweld 2", *body, lines[-1]]))


def compute_model(program, **attributes):
    """One Compute node. Its inputs are `sizes`, if it has any, and x0, x1 and so on."""
    steps = program.instructions
    types = [step.dtype for step in steps if step.name == "input"]
    inputs = [helper.make_tensor_value_info(f"x{k}", t, None) for k, t in enumerate(types)]
    outputs = [
        helper.make_tensor_value_info(f"y{k}", steps[value].dtype, None)
        for k, value in enumerate(program.outputs)
    ]
    has_sizes = any(step.name == "sizes" for step in steps)
    node = helper.make_node(
        "Compute",
        ["sizes" * has_sizes, *(x.name for x in inputs)],
        [y.name for y in outputs],
        domain=_native.DOMAIN,
        program=str(program),
        **attributes,
    )
    inputs += [helper.make_tensor_value_info("sizes", onnx.TensorProto.INT64, None)] * has_sizes
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(_native.DOMAIN, 1)]
    graph = helper.make_graph([node], "g", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feed_of(inputs, sizes=None):
    feed = {f"x{k}": x for k, x in enumerate(inputs)}
    return feed if sizes is None else feed | {"sizes": np.array(sizes, np.int64)}
