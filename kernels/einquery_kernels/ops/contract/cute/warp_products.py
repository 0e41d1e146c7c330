"""The ways a warp multiplies its part of a shared-memory tile.

All keep the tensor cores' accumulator layout. With `g, t = divmod(lane, 4)`, `acc[i, j, c]` is the cell in row
`8 * i + g` and column `8 * j + 2 * t + c`. A fragment has one row for each block of eight rows or columns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from einquery_kernels.ops.contract.cute.einfold import TYPES, choose, load_shared, ptx


class Strides(NamedTuple):
    """Of an operand's tile in shared memory, in bytes. Python values where the variant fixes them."""

    row: Any
    k: Any
    along_k: Any  # whether k is the contiguous direction


def mma(instruction: str, kind: Any, a: list[Any], b: list[Any], c: list[Any]) -> Any:
    def registers(prefix: str, start: int, count: int) -> str:
        return "{" + ", ".join(f"{{${prefix}{start + i}}}" for i in range(count)) + "}"

    inputs = registers("r", 0, len(a)), registers("r", len(a), len(b)), registers("r", len(a) + len(b), len(c))
    code = f"mma.sync.aligned.{instruction} {registers('w', 0, len(c))}, {', '.join(inputs)};"
    return ptx(code, [kind] * len(c), *a, *b, *c)


def _multiply_blocks(instruction: str, blocks: int, acc: cute.Tensor, rA: cute.Tensor, rB: cute.Tensor) -> None:
    """One instruction for every `blocks` row blocks and every column block."""
    (rows, columns, _), depth = acc.shape, rA.shape[1]
    for i in range(0, rows, blocks):
        # Going back and forth keeps one operand the same between any two instructions.
        for j in range(columns) if i // blocks % 2 == 0 else reversed(range(columns)):
            cells = [(i + block, j, c) for block in range(blocks) for c in range(2)]
            a = [rA[i + block, k] for k in range(depth) for block in range(blocks)]
            b = [rB[j, k] for k in range(depth)]
            results = mma(instruction, acc.element_type, a, b, [acc[cell] for cell in cells])
            for cell, result in zip(cells, results, strict=True):
                acc[cell] = result


@dataclass(frozen=True)
class DoubleMma:
    """float64 tensor cores. Narrower inputs are widened on their way from shared memory."""

    element: str
    step: int
    rows: int  # of the instruction: 16, or 8 before sm_90
    accumulator = Float64

    def fragment(self, blocks: int, is_b: bool) -> cute.Tensor:
        return cute.make_rmem_tensor((blocks, self.step // 4), Float64)

    def lane_offset(self, lane: Int32, strides: Strides, is_b: bool) -> Int32:
        return (lane >> 2) * strides.row + (lane & 3) * strides.k

    def load(self, fragment: cute.Tensor, address: Int32, strides: Strides) -> None:
        for block in range(fragment.shape[0]):
            for k in range(fragment.shape[1]):
                at = address + (8 * block * strides.row + 4 * k * strides.k)
                fragment[block, k] = Float64(load_shared(TYPES[self.element], at))

    def multiply(self, acc: cute.Tensor, rA: cute.Tensor, rB: cute.Tensor) -> None:
        _multiply_blocks(f"m{self.rows}n8k{self.step}.row.col.f64.f64.f64.f64", self.rows // 8, acc, rA, rB)


@dataclass(frozen=True)
class HalfMma:
    """16-bit tensor cores, accumulating in float32."""

    element: str
    step = 16
    accumulator = Float32

    def fragment(self, blocks: int, is_b: bool) -> cute.Tensor:
        return cute.make_rmem_tensor((blocks, 2), Int32)

    def lane_offset(self, lane: Int32, strides: Strides, is_b: bool) -> Int32:
        line = choose(strides.along_k, strides.row, strides.k)
        return (lane & 7) * line + (lane & 8) * strides.k + ((lane & 16) >> 1) * strides.row

    def load(self, fragment: cute.Tensor, address: Int32, strides: Strides) -> None:
        operands = "shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];"
        code = (
            "{ .reg .pred p; setp.ne.s32 p, {$r1}, 0;"
            f" @p ldmatrix.sync.aligned.m8n8.x4.{operands} @!p ldmatrix.sync.aligned.m8n8.x4.trans.{operands} }}"
        )
        for block in range(0, fragment.shape[0], 2):
            words = ptx(code, [Int32] * 4, address + 8 * block * strides.row, Int32(strides.along_k))
            for position, word in enumerate(words):
                fragment[block + position // 2, position % 2] = word

    def multiply(self, acc: cute.Tensor, rA: cute.Tensor, rB: cute.Tensor) -> None:
        _multiply_blocks(f"m16n8k16.row.col.f32.{self.element}.{self.element}.f32", 2, acc, rA, rB)


@dataclass(frozen=True)
class Scalar:
    """Plain multiply-adds: for int64, and for float32 on cards with slow float64."""

    element: str
    step = 1

    @property
    def accumulator(self) -> Any:
        return Float32 if self.element == "f32" else Int64

    def fragment(self, blocks: int, is_b: bool) -> cute.Tensor:
        return cute.make_rmem_tensor((blocks, 2 if is_b else 1), TYPES[self.element])

    def lane_offset(self, lane: Int32, strides: Strides, is_b: bool) -> Int32:
        return ((lane & 3) * 2 if is_b else lane >> 2) * strides.row

    def load(self, fragment: cute.Tensor, address: Int32, strides: Strides) -> None:
        for block in range(fragment.shape[0]):
            for c in range(fragment.shape[1]):
                fragment[block, c] = load_shared(TYPES[self.element], address + (8 * block + c) * strides.row)

    def multiply(self, acc: cute.Tensor, rA: cute.Tensor, rB: cute.Tensor) -> None:
        instruction = {"f32": "fma.rn.f32", "i32": "mad.wide.s32", "i64": "mad.lo.s64"}[self.element]
        code = instruction + " {$w0}, {$r0}, {$r1}, {$r2};"
        for i in range(acc.shape[0]):
            for j in range(acc.shape[1]):
                for c in range(2):
                    acc[i, j, c] = ptx(code, [self.accumulator], rA[i, 0], rB[j, c], acc[i, j, c])
