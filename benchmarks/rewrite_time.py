"""How the time to rewrite grows with the number of nodes. Each model repeats one block."""

from __future__ import annotations

import time

from common import arguments, parse, verdicts

import ortweld

SIZES = (10_000, 100_000)
SIGNATURE = "(float[N,8] x0, int64[E] src, int64[E,1] dst, float[8,8] w) => (float[N,8] y)"
# name -> (nodes in a block, the block that makes x<next> from x<k>)
BLOCKS = {
    "nothing to do": (2, "m{k} = MatMul(x{k}, w) x{next} = Relu(m{k})"),
    "one elementwise region": (
        4,
        """n{k} = Neg(x{k}) e{k} = Tanh(x{k}) c{k} = Less(n{k}, e{k})
        x{next} = Where(c{k}, n{k}, e{k})""",
    ),
    "graph layers": (
        10,
        """m{k} = MatMul(x{k}, w) g{k} = Gather(m{k}, src) s{k} = Shape(g{k})
        i{k} = Expand(dst, s{k}) t{k} = Shape(m{k}) z{k} = ConstantOfShape(t{k})
        a{k} = ScatterElements<reduction = "add">(z{k}, i{k}, g{k})
        n{k} = Neg(a{k}) c{k} = Less(n{k}, a{k}) x{next} = Where(c{k}, n{k}, a{k})""",
    ),
}


def seconds(name: str, nodes: int, device: str) -> float:
    length, block = BLOCKS[name]
    count = nodes // length
    body = " ".join(block.format(k=k, next=k + 1) for k in range(count))
    model = parse(f"{SIGNATURE} {{ {body} y = Identity(x{count}) }}")
    start = time.process_time()
    result = ortweld.rewrite(model, device)
    elapsed = time.process_time() - start
    if name != "nothing to do" and len(result.model.graph.node) > nodes / 2:
        raise SystemExit(f"{name} was not rewritten")
    return elapsed


if __name__ == "__main__":
    settings = arguments(__doc__, *BLOCKS)
    for name in settings.cases:
        small, large = (seconds(name, nodes, settings.device) for nodes in SIZES)
        print(
            f"{name} [s]: {SIZES[0]} nodes {small:.1f}, {SIZES[1]} nodes {large:.1f}",
            *verdicts({"linear (<= 15x)": large <= 15 * small}),
            sep=" | ",
            flush=True,
        )
