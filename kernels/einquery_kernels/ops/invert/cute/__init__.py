"""Kernel source, which only the compiler's process imports."""
