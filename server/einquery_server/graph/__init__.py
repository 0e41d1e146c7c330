"""The logical graph: what a statement computes, in index notation, with no kernels, buffers or table values.

A *node* is a tensor over named axes. A *term* is pointwise work that reads nodes at positions. Nodes are defined by
terms, so the two alternate down to the inputs.
"""
