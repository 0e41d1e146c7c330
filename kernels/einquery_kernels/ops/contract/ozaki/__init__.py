"""float64 products on int8 tensor cores, by the second Ozaki scheme.

Each row of each operand is scaled by a power of two and rounded to integers. Those are multiplied exactly, once for
each of several coprime moduli that fit a byte, and the Chinese remainder theorem gives each sum back, to be rounded
once. The kernels in `cute` run in this order. In a warm run the host waits for none of them:

- `survey` and `summarise` measure the rows.
- `decide` chooses the scales and the number of moduli, or refuses the data.
- `split` takes the residues.
- `wgmma_product` or `mma_product` multiplies them.
- `combine` makes the result.
"""
