"""Generated fusion: inside a captured step, chains of elementwise ops, casts and reductions become single kernels.

`deferring` records such ops as `values` and launches nothing. When a value's memory is reached for, `grouping` decides
what its kernel computes and stores, and `source` writes that kernel. docs/internals/fusion.md tells the whole of it.
"""
