"""Tensors: the class, the autograd tape, fusion, the ops and capture."""

# The class knows nothing of the ops, so that imports go one way. This gives it its methods.
import hangsafe._tensor.ops.methods  # noqa: F401
