"""Loops in a few words."""

import numpy as np
from harness import check_parity, parse, programs, signature, standard_ops

CONSTANTS = """bool yes = {1}, bool no = {0}, int64 zero = {0}, int64 one = {1}, int64 two = {2},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1}, float half = {0.5},
    int64[1] end = {9223372036854775807}, int64 forever = {9223372036854775807}"""


def looped(
    feed, body, states=None, items=(), count="n", start="yes", before="", after="", opset=20
):
    """A Loop of float results, whose counter is `i`. Every size of every input is symbolic.

    The body reads a state `s`, whose initial value `states` names, and makes `s_next`. It makes
    each of the items, and `again` if it has a condition. `after` may make `y` of `s_final` or
    `item_all`, and otherwise those are the model's outputs."""
    states = states or {}
    finals = [*(f"{name}_final" for name in states), *(f"{name}_all" for name in items)]
    results = ["again", *(f"{name}_next" for name in states), *items]
    condition = "" if "again =" in body else "again = Identity(go)"
    outputs = ", ".join(f"float[] {name}" for name in (["y"] if after else finals))
    return parse(
        f"""({signature(feed)}) => ({outputs}) <{CONSTANTS}> {{ {before}
        {", ".join(finals)} = Loop({", ".join([count, start, *states.values()])}) <body = step
            ({", ".join(["int64 i", "bool go", *states])}) => ({", ".join(results)})
            {{ {body} {condition} }}> {after} }}""",
        opset,
    )


def with_counts(feed, *counts):
    return [feed | {"n": np.array(count)} for count in counts]


def check_scan(model, feed, provider, tolerance=0.0, **options):
    settings = {"only": ["scan"]} | options
    welded = check_parity(model, feed, provider, None, tolerance=tolerance, **settings)
    assert any(" = scan " in text for text in programs(welded))
    assert not {"Loop", "Scan"} & set(standard_ops(welded))
    return welded
