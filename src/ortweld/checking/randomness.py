"""Makes two models draw the same random numbers, so that their results can be compared.

A seed would not do: providers have different generators, and each run moves them on. So a random
node becomes a lookup in a fixed table, which is drawn with the node's own attributes.
"""

import zlib
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortweld.rewriter.files import protos

_TABLED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_SEEDED = (*_TABLED, "Multinomial", "Dropout")
_TABLE_SIZE = 4099  # a prime, so that no axis repeats it
_OPSET_WITH_CAST_LIKE, _OPSET_WITH_RANGE = 15, 11


def fix_draws(a: onnx.ModelProto, b: onnx.ModelProto) -> int:
    """Changes both models, and says how many random nodes A has."""
    ours, theirs = ([node.name for node in protos.nodes(m) if is_random(node)] for m in (a, b))
    # A table for each name shows if two draws were merged. The rewriter renames shared names.
    names_last = not a.functions and len(set(ours)) == len(ours)
    known = set(ours) & set(theirs) if names_last else set()
    opset = min(map(_opset, (a, b)))
    for body in (*protos.bodies(a), *protos.bodies(b)):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if not is_random(node):
                continue
            seed = zlib.crc32(node.name.encode()) if node.name in known else 0
            if node.op_type in _TABLED and opset >= _OPSET_WITH_RANGE:
                protos.replace_node(body, position, _lookup(node, seed, opset))
            elif all(attribute.name != "seed" for attribute in node.attribute):
                number = seed % 2**24
                is_float = node.op_type != "Dropout"
                node.attribute.append(
                    helper.make_attribute("seed", float(number) if is_float else number)
                )
    return len(ours)


def is_random(node: onnx.NodeProto) -> bool:
    is_inference = node.op_type == "Dropout" and not any(node.input[2:])
    return node.domain in ("", "ai.onnx") and node.op_type in _SEEDED and not is_inference


def _opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def _lookup(node: onnx.NodeProto, seed: int, opset: int) -> list[onnx.NodeProto]:
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"ortweld.draw.{node.output[0]}.{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(numbers: Any, dtype: Any = np.int64) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(numbers, dtype)))

    like = node.input[0] if node.input else add("ConstantOfShape", constant(given.get("shape", [])))
    places = add("Range", constant(0), add("Size", like), constant(1))
    places = add("Mod", places, constant(_TABLE_SIZE))
    draws = add("Gather", constant(_table(node.op_type, given, seed), np.float32), places)
    draws = add("Reshape", draws, add("Shape", like))
    if node.op_type == "Bernoulli":
        draws = add("Less", draws, add("Cast", like, to=onnx.TensorProto.FLOAT))
    if "dtype" in given or opset < _OPSET_WITH_CAST_LIKE:
        add("Cast", draws, to=given.get("dtype", onnx.TensorProto.FLOAT))
    else:
        add("CastLike", draws, like)
    nodes[-1].output[0] = node.output[0]
    return nodes


def _table(op_type: str, given: dict[str, Any], seed: int) -> Any:
    random = np.random.default_rng(seed)
    if op_type.startswith("RandomNormal"):
        return given.get("mean", 0) + given.get("scale", 1) * random.standard_normal(_TABLE_SIZE)
    low, high = given.get("low", 0), given.get("high", 1)
    return low + (high - low) * random.random(_TABLE_SIZE)
