"""The operations, one folder each. The catalogue finds the folders by itself, so a new one changes no other file.

    __init__.py     the function that callers use, with its contract. It takes any backend
    reference.py    the operation in NumPy, which is also what the CPU backend runs
    launch.py       the launch code for a GPU, and `VARIANTS`, the kernels that it may launch
    cute/           those kernels' source. Only the compiler's process imports it

A result is compact and row-major, in a buffer that may share the memory of an input.
"""
