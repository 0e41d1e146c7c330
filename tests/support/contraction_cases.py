"""Types and awkward sizes that between them reach every variant of the general contraction kernels."""

import ml_dtypes

# a, b and the result
TYPES = [
    ("float64", "float64", "float64"),
    ("float32", "float32", "float32"),
    ("float32", "float64", "float64"),
    ("float16", "float16", "float16"),
    (ml_dtypes.bfloat16, ml_dtypes.bfloat16, "float32"),
    ("int8", "int8", "int64"),
    ("int32", "int32", "int64"),
    ("int64", "int64", "int64"),
]
CASES = [
    ("ik,kj->ij", {"i": 131, "j": 67, "k": 257}),
    ("akb,jk->jba", {"a": 12, "b": 48, "j": 24, "k": 20}),
    *((equation, {"i": 136, "j": 72, "k": 264}) for equation in ("ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ij")),
    ("ki,jk->ji", {"i": 13, "j": 149, "k": 7}),
    ("ik,kj->ij", {"i": 1, "j": 1, "k": 1}),
    ("lik,jkl->ji", {"i": 9, "j": 30, "k": 12, "l": 20}),
    ("bik,bkj->bij", {"b": 11, "i": 5, "j": 3, "k": 7}),
    ("ik,k->i", {"i": 37, "k": 1009}),
    ("ki,k->i", {"i": 37, "k": 1009}),
    ("k,k->", {"k": 5003}),
    ("ki,k->i", {"i": 3, "k": 30011}),
    ("i,j->ji", {"i": 61, "j": 131}),
]
