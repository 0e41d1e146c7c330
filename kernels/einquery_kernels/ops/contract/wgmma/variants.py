"""The compiled forms of the wgmma kernels."""

from __future__ import annotations

import itertools

import ml_dtypes
import numpy as np

from einquery_kernels.cuda.catalogue import Variant

ARCH = "sm_90a"

FLOAT_NAMES: dict[np.dtype, str] = {
    np.dtype(np.float16): "f16",
    np.dtype(ml_dtypes.bfloat16): "bf16",
    np.dtype(np.float32): "f32",
    np.dtype(np.float64): "f64",
}


def _variant(name: str, source: str, signature: str, /, **options: object) -> Variant:
    return Variant(name, f"contract.cute.{source}", signature, options, (ARCH,))


def _product(name: str, arithmetic: str, a: str, b: str, a_along_k: bool = True, b_along_k: bool = True) -> Variant:
    options = {"arithmetic": arithmetic, "a": a, "b": b, "a_along_k": a_along_k, "b_along_k": b_along_k}
    return _variant(f"wgmma_{name}", "wgmma_gemm", "i64 i64 i64 i64 i64 i64", **options)


# By the operands' elements, and whether each runs along K. A name ends in the contiguous direction of A and of B.
PRODUCTS = {
    (half, half, a, b): _product(f"{half}_{'k' if a else 'm'}{'k' if b else 'n'}", half, half, half, a, b)
    for half, a, b in itertools.product(("f16", "bf16"), (True, False), (True, False))
}
PRODUCTS |= {(a, b, True, True): _product(a + b, "int8", a, b) for a, b in itertools.product(("s8", "u8"), repeat=2)}
PRODUCTS["split", "split", True, True] = _product("split", "split", "f16", "f16")

PACKS = {
    (source, target): _variant(
        f"pack_{source}_{target}", "wgmma_pack", "i64 i64 i64 i64 i32 i32 i32 i32", source=source, target=target
    )
    for source, target in [
        ("int", "int8"),
        ("f16", "copy"),
        *itertools.product(("f16", "f32", "f64"), ["bf16"]),
        *itertools.product(FLOAT_NAMES.values(), ("peak", "split")),
    ]
}

FINISHES = {
    result: _variant(f"finish_{result}", "wgmma_finish", f"i64 i32 i64 i64 i64 {factor} {factor}", result=result)
    for result, factor in [*((name, "f64") for name in FLOAT_NAMES.values()), ("i64", "i64")]
}

VARIANTS = (*PRODUCTS.values(), *PACKS.values(), *FINISHES.values())
