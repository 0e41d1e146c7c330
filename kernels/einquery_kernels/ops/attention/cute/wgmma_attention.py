"""`softmax(scale * Q K^T) V` in bfloat16 on Hopper's tensor cores, with the scores never stored.

A block takes one tile of queries. One warp streams the keys and values through a ring of stages, from the last block
that the tile can see down to the first. Each warpgroup has 64 queries. It scores one block and weighs the values of
the one before together, then takes its exponentials while the other warpgroups use the tensor core.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Float64, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda.tensor_map import TensorMap

from einquery_kernels.cuda.cute.trace import branch
from einquery_kernels.ops.contract.cute import hopper_ptx as hw

_KEYS = 128  # in a block
_GROUP_ROWS = 64
_LEAST = -3e38  # stands for the maximum of no scores, since -inf less -inf is NaN


@dataclass(frozen=True)
class Config:
    width: int  # of a packed row of Q, K and V: 64 or 128
    groups: int
    stages: int

    @property
    def queries(self) -> int:
        return self.groups * _GROUP_ROWS

    @property
    def block_bytes(self) -> int:
        return _KEYS * self.width * 2

    # Shared memory: the stages of K, the stages of V, Q, then the barriers.
    @property
    def v_at(self) -> int:
        return self.stages * self.block_bytes

    @property
    def q_at(self) -> int:
        return 2 * self.v_at

    @property
    def full_at(self) -> int:
        return self.q_at + self.queries * self.width * 2

    @property
    def empty_at(self) -> int:
        return self.full_at + 8 * self.stages


class Job(NamedTuple):
    limits: Any  # how many keys each query sees, as int32, or 0 if all see all
    out: Any  # float64, row-major (batch, query, column)
    flag: Any  # a word that is set if a query that sees some key has a result that is not finite
    batches: Any
    together: Any  # how many batches have their tiles interleaved
    queries: Any
    keys: Any
    columns: Any
    scale: Any  # positive, and times log2(e)


def make(**options: Any) -> Any:
    config = Config(**options)

    def rows_map(address: Any, rows: Any, batches: Any, box_rows: int) -> Any:
        pitch = config.width * 2 // 16
        words = (config.width, rows, batches, 1, 1, pitch, Int64(rows) * pitch, 1, 1)
        return hw.make_map(address, words, cutlass.Uint16, box_rows)

    @cute.jit
    def entry(
        q: Int64,
        k: Int64,
        v: Int64,
        limits: Int64,
        out: Int64,
        flag: Int64,
        batches: Int32,
        together: Int32,
        queries: Int32,
        keys: Int32,
        columns: Int32,
        scale: Float32,
        stream: CUstream,
    ) -> None:
        q_map = rows_map(q, queries, batches, config.queries)
        k_map, v_map = rows_map(k, keys, batches, _KEYS), rows_map(v, keys, batches, _KEYS)
        job = Job(limits, out, flag, batches, together, queries, keys, columns, scale)
        _attend(config, q_map, k_map, v_map, job).launch(
            grid=((queries + config.queries - 1) // config.queries * batches, 1, 1),
            block=(128 * (config.groups + 1), 1, 1),
            smem=config.empty_at + 8 * config.stages,
            min_blocks_per_mp=1,
            stream=stream,
        )

    return entry


@cute.kernel
def _attend(
    config: cutlass.Constexpr,
    q_map: cutlass.GridConstant[TensorMap],
    k_map: cutlass.GridConstant[TensorMap],
    v_map: cutlass.GridConstant[TensorMap],
    job: Job,
) -> None:
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())
    thread = cute.arch.thread_idx()[0]
    warp = cute.arch.make_warp_uniform(thread // 32)
    maps = (hw.map_address(q_map), hw.map_address(k_map), hw.map_address(v_map))
    batch, tile = _place(job)
    first_query = tile * config.queries
    limits = [_limit(job, first_query + row + thread % 32) for row in range(0, config.queries, 32)]
    most = cute.arch.warp_redux_sync(functools.reduce(cutlass.max, limits), "max")
    least = cute.arch.warp_redux_sync(functools.reduce(cutlass.min, limits), "min")
    blocks = cute.arch.make_warp_uniform((cutlass.max(most, 1) + _KEYS - 1) // _KEYS)
    masked = cute.arch.make_warp_uniform(cutlass.max(blocks - least // _KEYS, 1))
    if thread < config.stages:
        hw.barrier_init(shared + config.full_at + 8 * thread, 1)
        hw.barrier_init(shared + config.empty_at + 8 * thread, 4 * config.groups)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if warp >= 4 * config.groups:
        cute.arch.setmaxregister_decrease(32)
        if warp == 4 * config.groups:
            _load_blocks(config, shared, maps, batch, first_query, blocks)
    else:
        cute.arch.setmaxregister_increase(160 if config.groups == 3 else 232)
        _weigh_blocks(config, shared, job, warp, batch, first_query, blocks, masked)


def _place(job: Job) -> tuple[Any, Any]:
    """This block's batch and tile. Late queries see the most keys, so in each set of batches they start first.

    Sets are counted from the end, so that the last is whole, and has enough short tiles to fill the card as it ends.
    """
    blocks = cute.arch.grid_dim()[0]
    tiles, from_end = blocks // job.batches, blocks - 1 - cute.arch.block_idx()[0]
    first_batch = from_end // (tiles * job.together) * job.together
    within, size = from_end - first_batch * tiles, cutlass.min(job.together, job.batches - first_batch)
    return first_batch + within % size, within // size


@cute.jit
def _limit(job: Job, query: Any) -> Any:
    limit = job.keys
    if job.limits != 0:
        limit = hw.load("global.nc", job.limits + Int64(cutlass.min(query, job.queries - 1)) * 4, Int32)
    return limit


def _load_rows(config: Config, target: Any, source: Any, rows: int, first: Any, batch: Any, full: Any) -> None:
    for column in range(0, config.width, 64):
        hw.load_box(target + column * rows * 2, source, (column, first, batch, 0, 0), full)


@cute.jit
def _load_blocks(config: cutlass.Constexpr, shared: Any, maps: Any, batch: Any, first_query: Any, blocks: Any) -> None:
    for step in cutlass.range(blocks, unroll=1):
        stage, first_key = step % config.stages, (blocks - 1 - step) * _KEYS
        full, k_stage = shared + config.full_at + 8 * stage, shared + stage * config.block_bytes
        hw.barrier_wait(shared + config.empty_at + 8 * stage, (step // config.stages + 1) % 2)
        with cute.arch.elect_one():
            if step == 0:
                hw.barrier_expect(full, 2 * config.block_bytes + config.full_at - config.q_at)
                _load_rows(config, shared + config.q_at, maps[0], config.queries, first_query, batch, full)
            else:
                hw.barrier_expect(full, 2 * config.block_bytes)
            _load_rows(config, k_stage, maps[1], _KEYS, first_key, batch, full)
            _load_rows(config, k_stage + config.v_at, maps[2], _KEYS, first_key, batch, full)


class State(NamedTuple):
    """What a lane holds. It has two rows, and register i of `scores` or `total` is in row `i // 2 % 2`."""

    q: Any
    k: Any
    v: Any
    scores: Any
    weights: Any  # the previous block's, as bfloat16
    total: Any
    peaks: Any
    sums: Any  # of this lane's weights alone
    last_keys: Any  # the last that each row sees


def _scoring(config: Config) -> Any:
    modes = (warpgroup.OperandSource.SMEM, hw.major_mode(True), hw.major_mode(True))
    return warpgroup.MmaF16BF16Op(BFloat16, Float32, (_GROUP_ROWS, _KEYS, 16), *modes)


def _weighing(config: Config) -> Any:
    modes = (warpgroup.OperandSource.RMEM, hw.major_mode(True), hw.major_mode(False))
    return warpgroup.MmaF16BF16Op(BFloat16, Float32, (_GROUP_ROWS, config.width, 16), *modes)


def _start(config: Config, shared: Any, job: Job, group: Any, row: Any) -> State:
    scoring, weighing = (cute.make_tiled_mma(op(config), (config.groups, 1, 1)) for op in (_scoring, _weighing))
    sQ = hw.staged_tiles(shared + config.q_at, BFloat16, (config.queries, config.width, 1), True)
    sK = hw.staged_tiles(shared, BFloat16, (_KEYS, config.width, config.stages), True)
    sV = hw.staged_tiles(shared + config.v_at, BFloat16, (config.width, _KEYS, config.stages), False)
    state = State(
        q=scoring.make_fragment_A(scoring.get_slice(group * 128).partition_A(sQ)),
        k=scoring.make_fragment_B(scoring.get_slice(0).partition_B(sK)),
        v=weighing.make_fragment_B(weighing.get_slice(0).partition_B(sV)),
        scores=cute.make_rmem_tensor(scoring.partition_shape_C((config.queries, _KEYS)), Float32),
        weights=cute.make_rmem_tensor(weighing.partition_shape_A((config.queries, _KEYS)), BFloat16),
        total=cute.make_rmem_tensor(weighing.partition_shape_C((config.queries, config.width)), Float32),
        peaks=cute.make_rmem_tensor(2, Float32),
        sums=cute.make_rmem_tensor(2, Float32),
        last_keys=tuple(_limit(job, row + 8 * i) - 1 for i in range(2)),
    )
    state.total.fill(0.0)
    state.peaks.fill(_LEAST)
    state.sums.fill(0.0)
    return state


def _row_registers(tensor: Any, row: int) -> list[int]:
    return [i for i in range(cute.size(tensor)) if i // 2 % 2 == row]


def _fold(combine: Any, values: list[Any]) -> Any:
    """Reduce in four chains, which can be in flight together."""
    chains = values[:4]
    for i, value in enumerate(values[4:]):
        chains[i % 4] = combine(chains[i % 4], value)
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]))


def _across_row(combine: Any, value: Any) -> Any:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def _exp2(value: Any) -> Any:
    return hw.ptx("ex2.approx.ftz.f32 $0, $1;", value, returns=[Float32], pure=True)


def _exponentiate(state: State, scale: Any, first_key: Any) -> list[Any]:
    """Turn the scores into weights in place, masking them if `first_key` is given. Returns each row's rescaling."""
    factors = []
    for row in range(2):
        registers = _row_registers(state.scores, row)
        scores = [state.scores[i] for i in registers]
        if first_key is not None:
            last = state.last_keys[row] - first_key - cute.arch.lane_idx() % 4 * 2
            seen = [last >= i // 4 * 8 + i % 2 for i in registers]
            scores = [hw.choose(flag, score, float("-inf")) for flag, score in zip(seen, scores, strict=True)]
        peak = cute.arch.fmax(state.peaks[row], _across_row(cute.arch.fmax, _fold(cute.arch.fmax, scores)) * scale)
        factors.append(_exp2(state.peaks[row] - peak))
        weights = [_exp2(score * scale - peak) for score in scores]
        for i, weight in zip(registers, weights, strict=True):
            state.scores[i] = weight
        state.peaks[row] = peak
        state.sums[row] = state.sums[row] * factors[row] + _fold(lambda x, y: x + y, weights)
    return factors


def _weigh(config: Config, state: State, step: Any) -> None:
    for i in range(_KEYS // 16):
        values = state.v[None, None, i, step % config.stages]
        hw.multiply(_weighing(config), state.total, state.weights[None, None, i], values, True)
    warpgroup.commit_group()


def _step(config: Config, shared: Any, state: State, scale: Any, step: Any, first_key: Any, first: bool) -> None:
    """Score one block, and unless it is the first, add in the one before."""
    stage = step % config.stages
    hw.barrier_wait(shared + config.full_at + 8 * stage, step // config.stages % 2)
    warpgroup.fence()
    for i in range(config.width // 16):
        hw.multiply(_scoring(config), state.scores, state.q[None, None, i, 0], state.k[None, None, i, stage], i > 0)
    warpgroup.commit_group()
    if not first:
        _weigh(config, state, step - 1)
    warpgroup.wait_group(0 if first else 1)
    factors = _exponentiate(state, scale, first_key)
    if not first:
        warpgroup.wait_group(0)
        hw.barrier_arrive(shared + config.empty_at + 8 * ((step - 1) % config.stages), cute.arch.lane_idx() == 0)
        for i in range(cute.size(state.total)):
            state.total[i] *= factors[i // 2 % 2]
    # Were this rounding pure, the compiler could put it off to the next step, whose scores then need other registers.
    pairs = cute.make_tensor(cute.recast_ptr(state.weights.iterator, dtype=Int32), cute.make_layout(_KEYS // 4))
    for i in range(cute.size(pairs)):
        pairs[i] = hw.pair("bf16", state.scores[2 * i], state.scores[2 * i + 1], pure=False)


@cute.jit
def _weigh_blocks(
    config: cutlass.Constexpr, shared: Any, job: Job, warp: Any, batch: Any, first_query: Any, blocks: Any, masked: Any
) -> None:
    """Only the first `masked` steps have keys that some query of the tile must not see."""
    group, row = warp // 4, first_query + warp * 16 + cute.arch.lane_idx() // 4
    state = _start(config, shared, job, group, row)
    _step(config, shared, state, job.scale, Int32(0), (blocks - 1) * _KEYS, True)
    for step in cutlass.range(1, masked, unroll=1):
        _step(config, shared, state, job.scale, step, (blocks - 1 - step) * _KEYS, False)
    for step in cutlass.range(masked, blocks, unroll=1):
        _step(config, shared, state, job.scale, step, None, False)
    warpgroup.fence()
    _weigh(config, state, blocks - 1)
    warpgroup.wait_group(0)
    _write(state, job, batch, row)


def _write(state: State, job: Job, batch: Any, first_row: Any) -> None:
    first_column = cute.arch.lane_idx() % 4 * 2
    inverses = [1.0 / _across_row(lambda x, y: x + y, state.sums[half]) for half in range(2)]

    def write(run: int) -> list[Any]:
        unsound = cutlass.Boolean(False)
        for half in range(2):
            row = first_row + 8 * half
            target = job.out + ((Int64(batch) * job.queries + row) * job.columns + first_column) * 8
            for i in _row_registers(state.total, half)[::run]:
                values, column = [state.total[i + n] * inverses[half] for n in range(run)], i // 4 * 8 + i % 2
                inside = (row < job.queries) & (job.columns - first_column > column)
                hw.store("global", target + column * 8, *map(Float64, values), when=inside)
                for value in values:
                    unsound |= inside & (state.last_keys[half] >= 0) & ~(hw.magnitude(value) < float("inf"))
        hw.store("global", job.flag, Int32(1), when=unsound)
        return []

    branch(job.columns % 2 == 0, lambda: write(2), lambda: write(1), ())
