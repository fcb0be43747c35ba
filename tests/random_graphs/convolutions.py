"""Patterns of depthwise and pointwise convolutions, as in networks for phones."""

from random_graphs import arithmetic, networks, tensors


def depthwise(s, m):
    m, channels = s.bounded(m), m.shape[1]
    filters = networks.weights(s, 9, channels).T.reshape(channels, 1, 3, 3)
    inputs = [m, s.constant(filters, m.dtype)]
    return s.op("Conv", inputs, m.dtype, m.shape, 3 * m.bound, group=channels, pads=[1] * 4)


def separable_blocks(s):
    m = tensors.arranged(s, tensors.narrowest(s), ("N", s.choice(4, 20), 5, 6))
    for _ in range(s.choice(1, 2, 3)):
        before, m = m, depthwise(s, m)
        if s.chance(0.4):
            m = arithmetic.unary(s, m)
        if s.chance(0.3):
            m = s.like(m, "Add", m, before, bound=m.bound + before.bound)
        if s.chance(0.2):
            s.keep(s.choice(m, s.shape_of(m)))
        m = networks.linear(s, m, axis=1)
    s.keep(m)
