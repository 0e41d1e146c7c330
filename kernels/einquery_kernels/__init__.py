"""Array kernels over buffers and layouts. Private to einquery."""
