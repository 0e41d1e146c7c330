"""CuTe source that every operation shares. Only the compiler's process imports it."""
