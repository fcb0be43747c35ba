"""Every feature of format 1, and which of them a model uses.

A feature is a short phrase, such as "Rows slice backwards". The list follows ops.md and
format_1.md in docs/internals.
"""

import re
from itertools import product

from harness import all_nodes
from onnx import AttributeProto, TensorProto, helper

from ortweld import _native
from ortweld.customops.schemas import DOMAIN, INPUTS

FLOATS = ("f32", "f64")
INTEGERS = ("i32", "i64")
NUMBERS = (*FLOATS, *INTEGERS)
COMPUTED = (*NUMBERS, "bool")
NARROW = ("f16", "bf16", "e4m3", "e5m2")
TYPES = (*COMPUTED, *NARROW)
FACTORS = ("f32", "f16", "bf16")
REDUCIBLE = (*NUMBERS, "f16", "bf16")
ONLY_MOVED = ("uint8", "int8", "uint16", "int16", "uint32", "uint64")
ONLY_MOVED += ("float8e4m3fnuz", "float8e5m2fnuz")
REDUCTIONS = ("add", "mul", "max", "min")
RESETS = ("none", "max", "min")
STAND_INS = ("f16 as uint16", "bf16 as uint16", "e4m3 as uint8", "e5m2 as uint8", "f16 as f32")
FOLD_TYPES = {"sum": NUMBERS, "mean": FLOATS, "max": COMPUTED, "min": COMPUTED}
OPCODES = {
    NUMBERS: "add sub mul div fmod pow max min neg abs sign relu leaky_relu lt le gt ge",
    COMPUTED: "eq",
    INTEGERS: "mod",
    FLOATS: """reciprocal sqrt floor ceil round exp expm1 log log1p sin cos tanh erf sigmoid
        softplus softsign gelu gelu_tanh hard_swish elu selu hard_sigmoid is_nan is_inf""",
    ("bool",): "logical_and logical_or logical_xor logical_not",
}
UNRELEASED_OPS = {"DeviceLoop", "Compute", "ComputeInPlace", "CpuCompute"}
OPTIONAL_INPUTS = {
    "ScatterElements": ("data_shape", "indices_shape"),
    "ScatterND": ("data_shape",),
    "Aggregate": ("data_shape", "source_index", "operand", "reset_value", "offsets", "order"),
    "SegmentSoftmax": ("offsets", "order"),
    "Rows": ("shape0", "shape1", "shape2", "shape3"),
}
SCATTERS = ("ScatterElements", "ScatterND")
INDEXED_OPS = (*SCATTERS, "Group", "Aggregate", "SegmentSoftmax")
# Their values are numbers or text of any kind, so only their presence is a feature.
FREE_ATTRIBUTES = ("slope", "row_bytes", "then_names", "else_names")


def phrases(*parts):
    """Each way to take one word from each part. A string is a part with one word."""
    choices = ([part] if isinstance(part, str) else part for part in parts)
    return {" ".join(words) for words in product(*choices)}


def _of_programs():
    return set().union(
        phrases("Fused", ("input", "output", "const", "cast", "cast from", "select"), TYPES),
        phrases("Fused", ("input", "output"), STAND_INS),
        phrases("Fused const", ("inf", "-inf", "nan")),
        phrases("Fused saturate", ("e4m3", "e5m2")),
        phrases("Fused select", ("auto", "branch", "predicate", "vote", "compact")),
        phrases("Fused", ("if", "scalar")),
        *(phrases("Fused reduce", fold, types) for fold, types in FOLD_TYPES.items()),
        *(phrases("Fused", names.split(), types) for types, names in OPCODES.items()),
    )


def _of_row_programs():
    return set().union(
        phrases("Rows index", (*INTEGERS, "part", "broadcast", "plan")),
        phrases("Rows load", (*TYPES, "in order", "broadcast", "every", "at", "shared")),
        phrases("Rows store", (*TYPES, "in order", "like", "at")),
        phrases("Rows", ("load", "store"), STAND_INS),
        phrases("Rows", ("matrix", "matmul of"), FACTORS),
        phrases("Rows matmul of f32 by", FACTORS),
        phrases("Rows", ("const", "cast", "select", "view", "expand", "transpose", "concat")),
        phrases("Rows saturate", ("e4m3", "e5m2")),
        phrases("Rows slice", ("without a step", "forwards", "with gaps", "backwards")),
        phrases("Rows fold", ("keeping the axis", "dropping the axis", "of an outer axis")),
        phrases(
            "Rows", ("store", "segment"), (*REDUCTIONS, "mean", "from a shape", "from a tensor")
        ),
        phrases("Rows", ("store", "segment"), "reset", RESETS),
        phrases("Rows scatter", REDUCIBLE),
        *(phrases("Rows fold", fold, types) for fold, types in FOLD_TYPES.items()),
        *(phrases("Rows", names.split()) for names in OPCODES.values()),
    )


def _of_chains():
    views = ("concat", "slice", "transpose", "unsqueeze", "reshape 0", "reshape 1", "expand")
    chain_ops = ("Dense", "Tiled", "Conditional")
    return set().union(
        phrases(chain_ops, ("matmul", "matmul transpose_b", "program", "with several outputs")),
        phrases(("Dense matmul", "Conditional matmul", "Tiled batched", "Tiled conv"), FACTORS),
        phrases("Tiled conv in", ("1", "2", "3")),
        phrases("Tiled", (*views, "softmax")),
        phrases(chain_ops, "of uint16"),
    )


def _of_nodes():
    return set().union(
        INPUTS.keys() - UNRELEASED_OPS,
        *(phrases(op, ("with", "without"), names) for op, names in OPTIONAL_INPUTS.items()),
        phrases((*INDEXED_OPS, "Rows"), ("check 0", "deterministic 1")),
        phrases(INDEXED_OPS, "index", INTEGERS),
        phrases("Aggregate source_index", INTEGERS),
        phrases(SCATTERS, "of", (*TYPES, *ONLY_MOVED)),
        phrases(SCATTERS, "type", NARROW),
        phrases(SCATTERS, "reduction", ("none", *REDUCTIONS, "mean")),
        phrases("ScatterElements", ("axis 0", "axis 1", "axis -1", "crop 1")),
        phrases("Group row_bytes"),
        phrases("Aggregate of", REDUCIBLE),
        phrases("Aggregate reduction", REDUCTIONS),
        phrases("Aggregate reset", RESETS),
        phrases("Aggregate combine", ("mul", "add")),
        phrases("Aggregate activation", ("relu", "leaky_relu")),
        phrases("Aggregate", ("slope", "divide_by_count 1", "count_indices 1")),
        phrases("SegmentSoftmax of", (*FLOATS, "f16", "bf16")),
        phrases(("Aggregate", "SegmentSoftmax"), ("broadcast_index 0", "type f16", "type bf16")),
        phrases("DeviceIf", ("then_names", "else_names", "without names", "with several outputs")),
        phrases("metadata ortweld.imitated"),
    )


FORMAT_1 = _of_programs() | _of_row_programs() | _of_chains() | _of_nodes()


def features_of(model):
    graph = model.graph
    declared = (*graph.input, *graph.value_info, *graph.output)
    numbers = {value.name: value.type.tensor_type.elem_type for value in declared}
    numbers |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    types = {name: _type_name(number) for name, number in numbers.items()}
    found = {f"metadata {entry.key}" for entry in model.metadata_props}
    for node in all_nodes(graph):
        if node.domain == DOMAIN:
            found.add(node.op_type)
            found.update(f"{node.op_type} {phrase}" for phrase in _node_features(node, types))
    return found


def _type_name(number):
    return _native.PROGRAM_TYPES.get(number) or TensorProto.DataType.Name(number).lower()


def _node_features(node, types):
    attributes = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        is_text = attribute.type == AttributeProto.STRING
        attributes[attribute.name] = value.decode() if is_text else value
    inputs = [types.get(name) for name in node.input]
    outputs = [types.get(name) for name in node.output]

    yield from _attribute_features(node.op_type, attributes)
    yield from _input_features(node, types)
    yield f"of {outputs[0]}"
    if len(outputs) > 1:
        yield "with several outputs"
    if node.op_type == "Fused":
        yield from _program_features(_lines(attributes["program"]), inputs, outputs)
    if node.op_type == "Rows":
        tensors = inputs[len(OPTIONAL_INPUTS["Rows"]) :]
        yield from _row_features(_lines(attributes["program"]), tensors, outputs)
    for name in ("chain", "then_chain", "else_chain"):
        if name in attributes:
            yield from _chain_features(_lines(attributes[name]))


def _attribute_features(op_type, attributes):
    for name, value in attributes.items():
        if name in FREE_ATTRIBUTES:
            yield name
        elif not re.search("program|chain|model", name):
            yield f"{name} {value}"
    if op_type in SCATTERS and "reduction" not in attributes:
        yield "reduction none"
    if op_type == "DeviceIf" and "then_names" not in attributes:
        yield "without names"


def _input_features(node, types):
    given = dict(zip(INPUTS[node.op_type], node.input, strict=False))
    for name in OPTIONAL_INPUTS.get(node.op_type, ()):
        yield f"with {name}" if given.get(name) else f"without {name}"
    if index := given.get("index") or given.get("indices"):
        yield f"index {types.get(index)}"
    if index := given.get("source_index"):
        yield f"source_index {types.get(index)}"


def _lines(text):
    """The words of each line after the header, without the `%n =` that defines a value."""
    return [line.split(" = ")[-1].split() for line in text.splitlines()[1:]]


def _stored(what, dtype, storage):
    return f"{what} {dtype}" if storage == dtype else f"{what} {dtype} as {storage}"


def _program_features(lines, inputs, outputs):
    *instructions, (_, *results) = lines
    types = {f"%{k}": words[1] for k, words in enumerate(instructions)}
    storage = iter(inputs)
    for name, dtype, *rest in instructions:
        yield name
        if name == "input":
            yield _stored("input", dtype, next(storage))
        elif name == "const":
            yield from phrases("const", (dtype, rest[0]))
        elif name == "cast":
            yield f"cast from {types[rest[0]]}"
            yield f"saturate {dtype}" if "saturate" in rest else f"cast {dtype}"
        elif name == "select":
            yield from phrases("select", (dtype, rest[-1]))
        elif name == "reduce":
            yield f"reduce {rest[1]} {dtype}"
        else:
            yield f"{name} {types[rest[0]]}"
    for result, storage in zip(results, outputs, strict=True):
        yield _stored("output", types[result], storage)


def _row_features(lines, inputs, outputs):
    instructions = [words for words in lines if words[0] != "store"]
    types = {}
    ranks = {}
    for k, (name, row, *rest) in enumerate(instructions):
        dtype, *sizes = re.findall(r"\w+", row)
        types[f"%{k}"] = dtype
        ranks[f"%{k}"] = len(sizes)
        yield name
        if name == "index":
            yield from phrases("index", (dtype, *filter(str.isalpha, rest)))
        elif name == "load":
            yield _stored("load", dtype, inputs[int(rest[0])])
            yield f"load {rest[1] if rest[1:] else 'in order'}"
        elif name == "matrix":
            yield f"matrix {dtype}"
        elif name == "matmul":
            yield f"matmul of {types[rest[0]]}"
            yield f"matmul of {types[rest[0]]} by {types[rest[1]]}"
        elif name == "cast" and "saturate" in rest:
            yield f"saturate {dtype}"
        elif name == "slice":
            yield f"slice {_direction(rest[3:])}"
        elif name == "fold":
            operand, fold, axis = rest
            yield f"fold {fold} {dtype}"
            yield f"fold {'keeping' if len(sizes) == ranks[operand] else 'dropping'} the axis"
            if int(axis) < ranks[operand] - 1:
                yield "fold of an outer axis"
        elif name == "segment":
            yield from _scatter_features("segment", dtype, rest[1:])
    for (_, value, *rest), storage in zip(lines[len(instructions) :], outputs, strict=True):
        yield _stored("store", types[value], storage)
        yield f"store {rest[0] if rest else 'in order'}"
        if "at" in rest:
            yield from _scatter_features("store", types[value], rest)


def _direction(step):
    if not step:
        return "without a step"
    if int(step[0]) < 0:
        return "backwards"
    return "forwards" if int(step[0]) == 1 else "with gaps"


def _scatter_features(what, dtype, words):
    """`words` are those of `at %i REDUCTION from K [shape S] [reset HOW K]`."""
    yield f"scatter {dtype}"
    yield f"{what} {words[2]}"
    yield f"{what} from a {'shape' if 'shape' in words else 'tensor'}"
    if "reset" in words:
        yield f"{what} reset {words[-2]}"


def _chain_features(lines):
    for name, *rest in lines[:-1]:
        yield name
        if name in ("matmul", "batched", "conv"):
            yield f"{name} {rest[0]}"
        if "transpose_b" in rest:
            yield "matmul transpose_b"
        if name == "conv":
            yield f"conv in {len(rest[3:]) // 4}"
        if name == "reshape":
            yield f"reshape {rest[-1]}"
