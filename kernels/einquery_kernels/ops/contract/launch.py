"""Contractions on a GPU."""

from __future__ import annotations

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.layout import Strided, View, is_compact, row_major
from einquery_kernels.ops.contract import dgemm, direct, tiled
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.contract.ozaki import variants as ozaki
from einquery_kernels.ops.contract.selection import Selector
from einquery_kernels.ops.contract.wgmma import variants as wgmma
from einquery_kernels.ops.copy.launch import copy

VARIANTS = (*dgemm.VARIANTS, *direct.VARIANTS, *ozaki.VARIANTS, *tiled.VARIANTS, *wgmma.VARIANTS)


def contract(device: CudaDevice, contraction: Contraction) -> Computed:
    c = contraction.c if contraction.beta != 0 else None
    if c is not None and not (c.dtype == contraction.dtype and is_compact(c) and address(c) % 16 == 0):
        c = copy(device, c, contraction.dtype).view
    if 0 not in contraction.a.shape and 0 not in contraction.b.shape:
        return device.part(Selector).contract(contraction, c)
    shape = contraction.shape
    if 0 in shape:
        return Computed(View(device.empty(0, contraction.dtype), row_major(shape)), "empty")
    # A sum over nothing is a product of zeros, and the usual kernels then apply alpha and beta.
    zero = device.zeros(1, contraction.dtype)
    zeros = View(zero, tuple(Strided((extent,), (0,)) for extent in shape))
    indices, dtype = contraction.out_indices, contraction.dtype
    alpha, beta = contraction.alpha, contraction.beta
    product = Contraction(zeros, indices, View(zero, ()), (), indices, dtype, "full", (0, 0), alpha, beta, c)
    return device.part(Selector).contract(product, c)
