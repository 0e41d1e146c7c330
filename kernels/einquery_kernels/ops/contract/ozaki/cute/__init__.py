"""The kernels of the Ozaki scheme. Only the compiler imports them."""
