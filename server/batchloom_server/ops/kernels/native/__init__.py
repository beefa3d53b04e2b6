"""The kernels' source, in numba's subset of Python. Only the compiler's process imports it.

The machine code runs without numba's runtime, so nothing here may raise or create an array.
"""
