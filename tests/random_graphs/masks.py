"""Work by boolean masks, and blocks and windows at computed coordinates."""

from dataclasses import replace

from random_graphs.builder import BOOL, F32, F64, I64, MAX_SIZE, Tensor


def _mask(s, shape):
    numbers = s.data(F32, shape, exact=True)
    return s.op("Greater", [numbers, s.constant(s.choice(-9, -1, 0, 1, 9), F32)], BOOL, shape)


def _coordinates(s, mask):
    rank = len(mask.shape)
    found = s.op("NonZero", [mask], I64, (rank, "?K"), MAX_SIZE, True)
    coordinates = s.view("Transpose", found, ("?K", rank), perm=[1, 0])
    if rank == 1 or s.chance(0.7):
        return coordinates
    columns = [s.view("Slice", coordinates, ("?K", 1), [k], [k + 1], [1]) for k in range(rank)]
    return s.like(coordinates, "Concat", *columns, axis=1)


def assignment(s):
    if s.opset < 13:
        return
    y = s.data(shape=s.choice(("N", 4), ("N", "C"), ("N", 2, 3), ("N",)), types=(F32, F64, I64))
    axes = int(s.random.integers(1, len(y.shape) + 1))
    mask, row = _mask(s, y.shape[:axes]), y.shape[axes:]
    chosen = _coordinates(s, mask)
    u = s.view("GatherND", s.data(y.dtype, y.shape), ("?K", *row), chosen)
    for _ in range(s.choice(0, 1, 2)):
        other = s.view("GatherND", s.data(y.dtype, y.shape), u.shape, chosen)
        other = s.choice(other, other, s.constant(2, y.dtype), s.data(y.dtype, row))
        u = s.like(u, s.choice("Add", "Sub", "Max"), u, other, bound=u.bound + other.bound)
    if s.chance(0.2) and y.dtype != I64:
        u = s.op("CumSum", [u, s.constant(0)], u.dtype, u.shape, u.bound * MAX_SIZE**3)
    if s.chance(0.15):
        u = s.data(y.dtype, y.shape)
    if u.shape == y.shape or s.chance(0.6):
        lacking = list(range(axes, len(y.shape)))
        if lacking:
            mask = s.view("Unsqueeze", mask, mask.shape + (1,) * len(lacking), lacking)
        chosen = _coordinates(s, s.view("Expand", mask, y.shape, s.shape_of(y)))
        flat = s.view("Reshape", u, ("?F",), [-1])
        u = s.view("Slice", flat, ("?K",), [0], s.size_of(chosen, 0))
    s.keep(s.like(y, "ScatterND", y, chosen, u, bound=max(y.bound, u.bound)))


def accumulation(s):
    """As the dynamo exporter writes it, with a sum of the mask for the count."""
    if s.opset < 16:
        return
    y = s.data(shape=s.choice(("N", 4), ("N", "C"), ("N",)), types=(F32, F64, I64))
    mask = _mask(s, y.shape)
    u = s.view("GatherND", s.data(y.dtype, y.shape), ("?K",), _coordinates(s, mask))
    if s.chance(0.3):
        s.keep(u)
    count = s.op("ReduceSum", [s.cast(s.view("Reshape", mask, ("?F",), [-1]), I64)], I64, (1,))
    u = s.view("Expand", s.choice(u, s.constant(2, y.dtype)), ("?K",), count)
    chosen = _coordinates(s, s.view("Expand", mask, y.shape, s.shape_of(y)))
    s.keep(s.like(y, "ScatterND", y, chosen, u, bound=y.bound + u.bound, reduction="add"))


def filtered_edges(s):
    if s.opset < 16:
        return
    x = s.data(shape=s.choice(("N", 4), ("N", "C"), ("N",)), types=(F32, F64))
    row, mask = x.shape[1:], _mask(s, ("E",))
    chosen = _coordinates(s, mask)
    positions = s.view("Squeeze", chosen, ("?K",), [1])

    def kept(tensor):
        shape = ("?K", *tensor.shape[1:])
        op, index = s.choice(("Gather", positions), ("GatherND", chosen), ("Compress", mask))
        return s.view(op, tensor, shape, index, **({"axis": 0} if op == "Compress" else {}))

    sources, targets = (s.input(I64, ("E",), below="N") for _ in range(2))
    weights = s.data(x.dtype, ("E", *(1,) * len(row)))
    is_late = s.chance(0.4)
    if not is_late:
        sources, weights = kept(sources), kept(weights)
    messages = s.view("Gather", x, (sources.shape[0], *row), sources)
    if s.chance(0.6):
        messages = s.like(messages, "Mul", messages, weights, bound=x.bound * weights.bound)
    if s.chance(0.4):
        messages = s.like(messages, "Abs", messages)
    messages, targets = kept(messages) if is_late else messages, kept(targets)
    if s.chance(0.3):
        extra = s.input(I64, ("N",), below="N")
        targets = s.op("Concat", [targets, extra], I64, ("?L",), axis=0)
        messages = s.op("Concat", [messages, x], x.dtype, ("?L", *row), axis=0)
    index = s.view("Unsqueeze", targets, (*targets.shape, 1), [1])
    bound = x.bound + 2 * MAX_SIZE * messages.bound
    s.keep(s.like(x, "ScatterND", x, index, messages, bound=bound, reduction="add"))


def block(s):
    if s.opset < 16:
        return
    x = s.data(shape=(5, 6, 4), types=(F32, F64, I64))
    sizes = (s.choice(1, 2, 5), s.choice(2, 3, 6))
    columns = []
    for axis, size in enumerate(sizes):
        steps = s.op("Range", [s.constant(k) for k in (0, size, 1)], I64, (size,))
        shape = tuple(size if k == axis else 1 for k in range(3))
        columns.append(
            s.view("Expand", s.view("Reshape", steps, shape, list(shape)), (*sizes, 1), [*sizes, 1])
        )
    grid = s.op("Concat", columns, I64, (*sizes, 2), axis=2)
    corner = s.like(s.constant([0, 0]), "Neg", s.input(I64, (2,), below=5))
    u, how = s.data(x.dtype, (*sizes, 4)), s.choice("none", "add")
    index = s.like(grid, "Add", grid, corner)
    s.keep(s.like(x, "ScatterND", x, index, u, bound=x.bound + u.bound, reduction=how))


def windows(s):
    if s.opset < 13:
        return
    x = s.data(shape=s.choice(("N", 14), ("N", 14, 2)))
    starts = s.view("Unsqueeze", s.input(I64, ("E",), below=6), ("E", 1), [1])
    index = s.op("Add", [starts, s.constant(range(8))], I64, ("E", 8))
    s.keep(replace(s.view("Gather", x, ("N", "E", 8, *x.shape[2:]), index, axis=1), below=None))


def segment_sum(s):
    """As tf2onnx writes it, through a table of each segment's members."""
    if s.opset < 18:
        return
    data, ids = s.data(F32, ("E", 3)), s.input(I64, ("E",), below="N")
    ids = s.like(ids, "Max", ids, s.constant(0))  # a negative one displaces others in the table
    length = s.shape_of(ids)
    ordered, order, *unique = (Tensor(s.model.name(), I64, ("?K",)) for _ in range(6))
    s.node("TopK", [ids, length], [ordered, order], largest=0)
    s.node("Unique", [ordered], unique)
    segment, counts = unique[2:]
    end = s.view("Squeeze", length, (), [0])
    counting = s.op("Range", [s.constant(0), end, s.constant(1)], I64, ("E",))
    place = s.like(ids, "Mod", counting, s.like(ids, "Gather", counts, segment))
    columns = [s.view("Unsqueeze", each, ("E", 1), [1]) for each in (ordered, place)]
    cells = s.op("Concat", columns, I64, ("E", 2), axis=1)
    segments = s.size_of(s.data(F32, ("N",)), 0)
    sizes = s.op("Concat", [segments, s.op("ReduceMax", [counts], I64, (1,))], I64, (2,), axis=0)
    nobody = s.filled(-1, I64, ("N", "?K"), sizes)
    members = s.like(nobody, "ScatterND", nobody, cells, order)
    padded = s.op("Concat", [data, s.constant([[0, 0, 0]], F32)], F32, ("?K", 3), axis=0)
    table = s.view("Gather", padded, ("N", "?K", 3), members)
    s.keep(s.op("ReduceSum", [table, [1]], F32, ("N", 3), data.bound * MAX_SIZE, keepdims=0))
