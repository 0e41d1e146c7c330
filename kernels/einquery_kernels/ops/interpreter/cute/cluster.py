"""Combining one value from each thread of a row, within a block or over a cluster of blocks.

In a cluster, every block has a barrier and a table for each fold, twice over: steps take turns, since one block may be
a step ahead of another. A warp sends its value to all the tables, and a barrier opens when its table is full. So no
block can exit while another still has something to send it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutlass import Float64, Int32, Int64, const_expr, cute

from einquery_kernels.cuda.cute.arithmetic import BINARY, IDENTITIES, across_lanes, across_warp
from einquery_kernels.cuda.cute.trace import (
    Value,
    bitcast,
    branch,
    instruction,
    least,
    load,
    loop,
    ptx,
    repeat,
    select,
    shared_base,
    store,
    use_jump_tables,
    when,
)
from einquery_kernels.formula import Op
from einquery_kernels.ops.interpreter.opcodes import CLUSTER_FOLDS, CLUSTER_WARPS

_TABLES = 2 * CLUSTER_FOLDS


def across_block(op: Op, own: Value) -> Value:
    """A block is (threads of a row, rows), and its shared memory starts with EXCHANGE_BYTES, where its warps meet."""
    (column, row, _), lanes = cute.arch.thread_idx(), cute.arch.block_dim()[0]
    thread = row * lanes + column

    def whole_warps() -> list[Value]:
        value = across_warp(op, own)
        return branch(lanes > 32, lambda: across_warps(value), lambda: [value], [value])

    def across_warps(value: Value) -> list[Value]:
        lane, warps = thread & 31, lanes >> 5
        store("shared", shared_base() + (thread >> 5) * 8, [value], only_if=lane == 0)
        cute.arch.barrier()
        (part,) = load("shared", shared_base() + (row * warps + least(lane, warps - 1)) * 8, Float64)
        cute.arch.barrier()
        return [across_warp(op, select(lane < warps, part, IDENTITIES[op]))]

    return branch(lanes < 32, lambda: [across_lanes(BINARY[op], own, lanes)], whole_warps, [own])[0]


def blocks_in_cluster() -> Value:
    return ptx("mov.u32 $0, %cluster_nctarank;", [Int32])[0]


def prepare(area: Value) -> None:
    """Every thread of the cluster calls this first. `area` is the address of CLUSTER_BYTES of shared memory."""

    def initialise() -> None:
        for number in range(_TABLES):
            ptx("mbarrier.init.shared.b64 [$0], 1;", [], area + 8 * number, pure=False)

    when(cute.arch.thread_idx()[0] == 0, initialise)
    cute.arch.mbarrier_init_fence()
    cute.arch.barrier()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def across_cluster(op: Op, own: Value, area: Value, fold: Value, step: Value) -> Value:
    thread, warps = cute.arch.thread_idx()[0], cute.arch.block_dim()[0] >> 5
    blocks, use = blocks_in_cluster(), 2 * fold + (step & 1)
    lane, barrier, table = thread & 31, area + 8 * use, area + 8 * (_TABLES + CLUSTER_WARPS * use)
    value = bitcast(across_warp(op, own), Int64)

    def send() -> None:
        cell = table + 8 * (cute.arch.block_idx_in_cluster() * warps + (thread >> 5))
        there = [instruction("mapa.shared::cluster.u32", Int32, address, lane) for address in (cell, barrier)]
        ptx("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [$0], $2, [$1];", [], *there, value, pure=False)

    def wait(_: Value) -> tuple[Value, list[Value]]:
        text = "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [$1], $2; selp.b32 $0, 1, 0, p; }"
        (opened,) = ptx(text, [Int32], barrier, (step >> 1) & 1, pure=False)
        return opened == 0, [opened]

    def gather(warp: Value, total: Value) -> list[Value]:
        return [BINARY[op](total, load("shared", table + 8 * warp, Float64)[0])]

    expect = "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
    when(thread == 0, lambda: ptx(expect, [], barrier, 8 * blocks * warps, pure=False))
    when(lane < blocks, send)
    repeat(wait, [Int32(0)])
    return across_warp(op, loop(lane, blocks * warps, 32, gather, [Float64(IDENTITIES[op])])[0])


def entry_of_rows(body: Callable[..., None], threads: int, clustered: bool, jump_tables: bool = False) -> Any:
    """An entry that takes the shape of its launch, and then the arguments of `body`. `threads` limits the registers."""

    @cute.kernel
    def kernel(arguments: tuple) -> None:
        body(*arguments)

    @cute.jit
    def entry(team: Int32, lanes: Int32, block_rows: Int32, blocks: Int32, shared: Int32, *arguments: Any) -> None:
        if const_expr(jump_tables):
            use_jump_tables()
        kernel(arguments[:-1]).launch(
            grid=(blocks, 1, 1),
            block=(lanes, block_rows, 1),
            cluster=(team, 1, 1) if clustered else None,
            max_number_threads=(threads, 1, 1),
            min_blocks_per_mp=1,
            smem=shared,
            stream=arguments[-1],
        )

    return entry
