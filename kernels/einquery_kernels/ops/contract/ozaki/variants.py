"""The compiled forms of the Ozaki scheme's kernels."""

from __future__ import annotations

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.ops.contract.wgmma.geometry import Geometry
from einquery_kernels.ops.contract.wgmma.variants import ARCH

_LAUNCH = "i32 i32"  # blocks and shared bytes
_CELLS = "i64 i64 i64 i64 i32 i32 i32 i32"
_THREE_WORDS = "i64 i64 i64"  # `Residues` or `Sizes`
_PRODUCT = "i64 i64 i64 i32 i32 i32 i32"
_OUTPUT = "i64 i64 i64 i64 i64 i32 i32"


def _variant(name: str, source: str, *signature: str, architectures: tuple[str, ...] | None = None) -> Variant:
    return Variant(f"ozaki_{name}", f"contract.ozaki.cute.{source}", " ".join(signature), {}, architectures)


SURVEY = _variant("survey", "survey", _LAUNCH, _CELLS, "i64 i32")
SUMMARISE = _variant("summarise", "summarise", _LAUNCH, "i64 i32 i32 i32 i64 i64")
DECIDE = _variant("decide", "decide", _LAUNCH, "i64 i32 i64 i64 i64 i64")
SPLIT = _variant("split", "split", _LAUNCH, _CELLS, _THREE_WORDS, _THREE_WORDS, "i64")
MMA = _variant("mma", "mma_product", _LAUNCH, _THREE_WORDS, _THREE_WORDS, _PRODUCT, "i32")
WGMMA = _variant(
    "wgmma",
    "wgmma_product",
    "i32",
    *[_THREE_WORDS] * 2,
    _PRODUCT,
    *["i32"] * len(Geometry._fields),
    architectures=(ARCH,),
)
COMBINE = _variant("combine", "combine", _LAUNCH, _PRODUCT, _OUTPUT, _THREE_WORDS, _THREE_WORDS, "f64 f64")

VARIANTS = (SURVEY, SUMMARISE, DECIDE, SPLIT, MMA, WGMMA, COMBINE)
