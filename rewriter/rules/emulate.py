"""A node that the target lacks in a narrow type is computed in float32.

    Softmax(x: bf16)   ->   Cast<bf16>(Softmax(Cast<float>(x)))

The fuse rule then folds the casts into the kernels around them.
"""

from ortweld.rewriter.editing.emulation import emulate_all as apply

__all__ = ["apply"]
