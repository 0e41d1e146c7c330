"""Hopper instructions over plain addresses: 32-bit ones for shared memory and 64-bit ones for global memory."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import tensor_map

from einquery_kernels.ops.contract.wgmma.geometry import BOX_BYTES

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d", "!llvm.ptr": "l"}


def ptx(text: str, *inputs: Any, returns: Sequence[Any] = (), pure: bool = False) -> Any:
    """Inline PTX. `$0`, `$1`, ... are the results and then the inputs."""
    values = [value.ir_value() if hasattr(value, "ir_value") else value for value in inputs]
    types = [kind.mlir_type for kind in returns]
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in types] + [_CONSTRAINTS[str(v.type)] for v in values]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    result = llvm.inline_asm(packed, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(types) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(returns)]
    return returns[0](result) if returns else None


def _operands(count: int, first: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def _suffix(kind: Any, count: int) -> str:
    return f"{f'.v{count}' if count > 1 else ''}.b{kind.width}"


def load(space: str, address: Any, kind: Any, count: int = 1) -> Any:
    return ptx(f"ld.{space}{_suffix(kind, count)} {_operands(count, 0)}, [${count}];", address, returns=[kind] * count)


def store(space: str, address: Any, *values: Any, when: Any = None) -> None:
    text = f"st.{space}{_suffix(type(values[0]), len(values))} [$0], {_operands(len(values), 1)};"
    if when is None:
        ptx(text, address, *values)
    else:
        ptx(f"@${len(values) + 1} {text}", address, *values, when)


def choose(condition: Any, yes: Any, no: Any) -> Any:
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def as_float(bits: Any) -> Any:
    return Int32(bits).bitcast(Float32)


def power_of_two(exponent: Any) -> Any:
    return as_float((exponent + 127) << 23)


def magnitude(value: Any) -> Any:
    return ptx("abs.f32 $0, $1;", value, returns=[Float32], pure=True)


def pair(element: str, first: Any, second: Any, pure: bool = True) -> Any:
    """Two float32 values rounded to `element`, "f16" or "bf16", in one register."""
    return ptx(f"cvt.rn.{element}x2.f32 $0, $2, $1;", first, second, returns=[Int32], pure=pure)


def await_earlier_kernels() -> None:
    """For a kernel launched with `use_pdl`, which may start while the one before it ends.

    Before this it may read only what the host uploaded. It must never read a kernel's output with `ld.global.nc`,
    which the assembler is free to move up.
    """
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def meet_cluster(relaxed: bool) -> None:
    """Wait for every thread of the cluster. Unless `relaxed`, their earlier writes can then be read."""
    cute.arch.sync_warp()
    (cute.arch.cluster_arrive_relaxed if relaxed else cute.arch.cluster_arrive)()
    cute.arch.cluster_wait()


def barrier_init(barrier: Any, count: Any) -> None:
    ptx("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, Int32(count))


def barrier_expect(barrier: Any, nbytes: Any) -> None:
    ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, Int32(nbytes))


def barrier_wait(barrier: Any, parity: Any) -> None:
    pointer = cute.make_ptr(Int64, barrier, cutlass.AddressSpace.smem, assumed_align=8)
    cute.arch.mbarrier_wait(pointer, parity)


def barrier_arrive(barrier: Any, when: Any) -> None:
    ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when)


def barrier_arrive_at(barrier: Any, block: Any, when: Any) -> None:
    """Arrive on the copy of a barrier that belongs to one block of the cluster."""
    ptx(
        "{ .reg .b32 peer; @$2 mapa.shared::cluster.u32 peer, $0, $1;"
        " @$2 mbarrier.arrive.shared::cluster.b64 _, [peer]; }",
        barrier,
        block,
        when,
    )


def make_map(address: Any, words: Sequence[Any], element: Any, box_rows: int) -> Any:
    """On the host: a five-dimensional map whose boxes are `box_rows` swizzled rows of `BOX_BYTES`."""
    return tensor_map.create_tensor_map_tiled(
        address,
        element,
        words[:5],
        words[5:],
        (BOX_BYTES * 8 // element.width, box_rows, 1, 1, 1),
        swizzle=tensor_map.TensorMapSwizzle.s128b,
        l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
    )


def map_address(descriptor: Any) -> Any:
    return Int64(descriptor.get_ptr().toint())


def load_box(
    target: Any, source: Any, position: Sequence[Any], barrier: Any, when: Any = True, to_both: bool = False
) -> None:
    """Start a TMA load. With `to_both`, it lands in both blocks of a cluster and counts on the barrier of each."""
    text = "@$8 cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$0], [$1, {$3, $4, $5, $6, $7}], [$2]"
    text = f"{text}.multicast::cluster {operands}, 3;" if to_both else f"{text} {operands};"
    ptx(text, target, source, barrier, *map(Int32, position), cutlass.Boolean(when))


def store_box(target: Any, position: Sequence[Any], source: Any) -> None:
    text = "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [$0, {$2, $3, $4, $5, $6}], [$1];"
    ptx(text, target, source, *map(Int32, position))
    cute.arch.cp_async_bulk_commit_group()


def store_matrices(address: Any, registers: Sequence[Any]) -> None:
    ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", address, *registers)


def major_mode(along_k: bool) -> Any:
    return OperandMajorMode.K if along_k else OperandMajorMode.MN


def staged_tiles(address: Any, element: Any, shape: tuple[int, int, int], along_k: bool) -> Any:
    """The (rows, K, stage) tensor that consecutive TMA boxes make in shared memory."""
    kind = warpgroup.SmemLayoutAtomKind.K_SW128 if along_k else warpgroup.SmemLayoutAtomKind.MN_SW128
    atom = warpgroup.make_smem_layout_atom(kind, element)
    layout = cute.tile_to_shape(atom, shape, order=(0, 1, 2) if along_k else (1, 0, 2))
    pointer = cute.make_ptr(element, address, cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)


def multiply(operation: Any, total: Any, a: Any, b: Any, accumulate: Any) -> None:
    """Issue one wgmma: `total = a * b`, or `total += a * b`."""
    mma = cute.make_tiled_mma(operation)
    mma.set(warpgroup.Field.ACCUMULATE, accumulate)
    cute.gemm(mma, total, a, b, total)
