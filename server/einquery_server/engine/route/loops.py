"""A recursive CTE on kernels: its loop runs before the program that reads it, and leaves the rounds that are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_kernels.layout import row_major
from einquery_server.engine.route.footprint import STEP_BYTES, program_bytes
from einquery_server.engine.route.request import REQUEST
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.frame import Frame, Labelled
from einquery_server.frontend.output import GuardTripped
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.rooms import Counted, Room
from einquery_server.frontend.sql.loops.counters import Rounds
from einquery_server.frontend.sql.loops.kept import HORIZON, Kept, room_for
from einquery_server.frontend.sql.loops.readers import Readers
from einquery_server.frontend.sql.loops.recurrence import Recurrence
from einquery_server.frontend.sql.loops.state import Part
from einquery_server.graph.axes import FIRST, Axis, cells, extents
from einquery_server.graph.carried import Carried, carried
from einquery_server.graph.declined import Declined, NoRoom
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.terms import BOOL, FALSE, FLOAT64, INT64, TRUE, Read, Term, all_of, apply, const, select
from einquery_server.graph.variables import Environment, Variable
from einquery_server.passes.contract_vectors import contract_vectors
from einquery_server.passes.emit import emit
from einquery_server.passes.pipeline import optimise
from einquery_server.runtime.cost import Rates
from einquery_server.runtime.loop import BATCH_STEPS, Body, Guarded, Loop, Runner, State, stacked
from einquery_server.runtime.steps import Step
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.handle import Tensor

_LIKELY_ROUNDS = 32  # of a loop that its values end
_DUCKDB_ROUND_S, _DUCKDB_ROW_S = 5e-5, 1.5e-8  # beside a round's operators
_CLEAR = Tensor.of(np.zeros(1))


def loop_frame(planner: Planner, block: r.Block, recurrence: Recurrence, readers: Readers) -> tuple[Frame, float]:
    """The rows that the statement may read of a recursive CTE, and the time that DuckDB would take over them."""
    state = recurrence.state
    counted, has_rows = state.conditions(recurrence.round)
    only_last = len(state.tables) > 1 or readers.read_only_the_last(state.counters)
    rounds = Rounds(state.counters, counted, FALSE if only_last else readers.wanted(planner, state.counters))
    last = None if counted is TRUE else rounds.look_ahead(planner.env, HORIZON)[0]
    if last is None and readers.may_stop_early:
        raise Declined("no counter bounds it, and DuckDB may end it early for a LIMIT or an EXISTS")
    is_certain = has_rows is TRUE and last is not None
    likely = _LIKELY_ROUNDS if last is None else last if is_certain else min(last, _LIKELY_ROUNDS)
    size = cells(state.grid.axes)
    kept = Kept(1, is_full=True) if only_last else room_for(planner, block.name, rounds, size, is_certain)
    keeps_most = kept.count > 1 and 8 * kept.count > np.asarray(kept.rounds)[-1]
    run = LoopRun(planner, recurrence, rounds, has_rows, kept, likely, keeps_most)
    first, each = recurrence.duckdb_seconds
    each += _DUCKDB_ROUND_S + _DUCKDB_ROW_S * size
    return _frame(planner, block, recurrence, run), first + likely * each


class LoopRun(Variable[list[Tensor]]):
    """It gives a guard and then, for each place of `kept`: whether it is filled, the counters, and the parts."""

    def __init__(
        self,
        planner: Planner,
        recurrence: Recurrence,
        rounds: Rounds,
        has_rows: Term,
        kept: Kept,
        likely_rounds: int,
        keeps_most: bool,
    ) -> None:
        state, round_ = recurrence.state, recurrence.round
        self.rounds, self.kept, self._likely_rounds = rounds, kept, likely_rounds
        recurring, counters = state.tables[-1], [Part(False, column) for column in rounds.counters]
        self.parts = [part for part in state.carried if part.recurring == recurring and part not in counters]
        # DuckDB may raise an error in the round that the counter rules out, so a loop with guards runs that one too.
        self._overruns = bool(round_.guards)
        has_rows = all_of([has_rows, rounds.goes_on]) if self._overruns else has_rows
        flags = [*round_.guards, *([] if has_rows is TRUE else [apply(Op.NOT, has_rows)])]
        live = _live_parts(recurrence, self.parts, flags)
        reads = [state.carried[part] for part in live]
        first, following = (
            [laid_out(terms[part], read.axes, read.node.dtype) for part, read in zip(live, reads, strict=True)]
            for terms in (state.first, round_.following)
        )
        self._on_gpu = planner.env[REQUEST].resources.devices.working[0].is_gpu
        self._rooms = list(map(_room, (*recurrence.first.guards, *round_.guards)))
        self._before: list[LoopRun] = []
        start, body = self._emit(planner, first, recurrence.first.guards), self._emit(planner, following, flags)
        sources, width = [read.node.value for read in reads if isinstance(read.node, Carried)], len(live)
        ends, guards = None if has_rows is TRUE else body[-1], body[width:][: len(round_.guards)]
        self._loop = Loop(start[:width], start[width:], Body(sources, body[:width], ends, guards), keeps_most)
        self._likes = [(extents(read.axes), read.node.dtype) for read in reads[: len(self.parts)]]
        planner.require_room(max((step.held_bytes for step in self._loop.steps), default=0) // 8, "a round's step")

    @property
    def nbytes(self) -> int:
        batches = 2 * BATCH_STEPS * STEP_BYTES  # one of each length
        own = program_bytes(self._loop.steps) + self._loop.invariant_bytes + batches
        return own + sum(loop.nbytes for loop in self._before)

    def seconds(self, rates: Rates) -> float:
        own = self._loop.seconds(rates, self._on_gpu, self._likely_rounds)
        return own + sum(loop.seconds(rates) for loop in self._before)

    def evaluate(self, env: Environment) -> list[Tensor]:
        """Under `explain` it only adds its step to the stats. Raises Outgrown."""
        request, kept = env[REQUEST], self.kept
        devices, found = request.resources.devices, list[tuple[int, State]]()
        for loop in self._before:
            env[loop]
        check, options = request.context.check, request.block_options
        runner = Runner(lambda slot: env[slot.source], devices, request.stats, check, options)
        if request.explain:
            self._loop.explain(runner)
            likes = [((), BOOL), *(((), INT64) for _ in self.rounds.counters), *self._likes]
            return [_CLEAR, *(_blank((kept.count, *shape), dtype) for shape, dtype in likes)]
        seen = itertools.count(1)

        def keep(number: int, state: State) -> None:
            if (count := next(seen)) <= kept.count:
                found.append((number, state[: len(self.parts)]))
            elif kept.room is None or count > kept.room.demand.most:
                raise NoRoom(f"the query reads over {count - 1:,} of a loop's rounds, which is more than memory allows")

        wanted = itertools.chain.from_iterable(block.tolist() for block in self.rounds.blocks(env))
        try:
            last = self._loop.run(runner, itertools.chain(wanted, [False] * self._overruns), keep)
        except Guarded as tripped:
            for room, count in zip(self._rooms, tripped.values, strict=False):
                if room:
                    room.note(env, int(count), may_shrink=False)
            raise GuardTripped from None
        if kept.room:
            kept.room.note(env, next(seen) - 1, may_shrink=True)
        filled = np.arange(kept.count) < len(found)
        numbers, states = zip(*found, *[last] * (kept.count - len(found)), strict=True)
        counters = (self.rounds.values(env, column, np.array(numbers)) for column in self.rounds.counters)
        parts = (stacked([state[n] for state in states], devices.working[0]) for n in range(len(self.parts)))
        return [_CLEAR, Tensor.of(filled), *map(Tensor.of, counters), *parts]

    def _emit(self, planner: Planner, state: Sequence[Term], flags: Sequence[Term]) -> list[Step]:
        flags = [select(apply(Op.LT, const(room.size), f), f, FALSE) if (room := _room(f)) else f for f in flags]
        graph = Graph((*state, *(laid_out(flag, (), FLOAT64) for flag in flags)), planner.precision)
        self._before += loops_in(graph)
        return emit(contract_vectors(optimise(graph)))


@dataclass(frozen=True, eq=False)
class _Result(Variable[Tensor]):
    run: LoopRun
    number: int

    def evaluate(self, env: Environment) -> Tensor:
        return env[self.run][self.number]


def loops_in(graph: Graph) -> list[LoopRun]:
    """Those that must have run before the graph's program starts."""
    values = (node.value for node in graph.nodes if isinstance(node, Carried))
    return list(dict.fromkeys(value.run for value in values if isinstance(value, _Result)))


def _room(guard: Term) -> Room | None:
    """For a guard that counts, and is set only if its count is more than this."""
    return guard.node.room if isinstance(guard, Read) and isinstance(guard.node, Counted) else None


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    return Tensor(np.broadcast_to(np.zeros((), dtype), math.prod(shape)), row_major(shape))


def _live_parts(recurrence: Recurrence, results: Sequence[Part], flags: Sequence[Term]) -> list[Part]:
    """The results, and then the other parts that they or the flags depend on."""
    live = dict.fromkeys(results)
    while True:
        read = set(Graph((*flags, *(recurrence.round.following[part] for part in live))).nodes)
        if not (
            more := [part for part, own in recurrence.state.carried.items() if own.node in read and part not in live]
        ):
            return list(live)
        live.update(dict.fromkeys(more))


def _frame(planner: Planner, block: r.Block, recurrence: Recurrence, run: LoopRun) -> Frame:
    state, kept, numbers = recurrence.state, run.kept, itertools.count(1)
    along, recurring = [Axis("round", kept.count)] * (kept.count > 1), state.tables[-1]

    def result(axes: Sequence[Axis], dtype: np.dtype) -> Term:
        return carried([*along, *axes], dtype, _Result(run, next(numbers)))

    filled, terms = result((), BOOL), {part: term for part, term in state.terms.items() if part.recurring == recurring}
    counters = {Part(False, column): result((), INT64) for column in run.rounds.counters}
    terms |= {} if recurring else counters
    terms |= {part: result(state.carried[part].axes, state.carried[part].node.dtype) for part in run.parts}
    frame = state.frame_of(terms)
    columns = list(frame.columns)
    for column in run.rounds.counters if kept.rounds is not None else ():
        kind, name = block.types[column], block.names[column]
        labels = pa.array(run.rounds.values(planner.env, column, np.asarray(kept.rounds)))
        labels = labels.cast(planner.scratch.arrow_type(kind, planner.timezone))
        columns[column] = Labelled(kind, Labels(labels), along[0] if along else FIRST, name)
    # This guard is never set. Reading it makes the loop run, and raise its errors, whatever else is read.
    guards = (carried((), FLOAT64, _Result(run, 0)),)
    frame = replace(frame, axes=(*along, *frame.axes), columns=tuple(columns), guards=guards)
    return frame if kept.is_full else frame.masked(filled, 1)
