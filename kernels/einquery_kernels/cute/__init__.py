"""Kernel sources in the CuTe DSL, one family a file. Only the compiler's process imports them."""
