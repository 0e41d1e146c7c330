"""Weigh what kernels would take against what they would save DuckDB."""

from __future__ import annotations

from collections.abc import Iterable

from einquery_server.engine.route.resources import Request
from einquery_server.engine.route.statement_plan import StatementPlan
from einquery_server.frontend import cost
from einquery_server.frontend.output import Output
from einquery_server.frontend.sql.relations import Block

# In seconds.
_TOLERABLE_LOSS = 0.02  # by one stage, in the hope that the next will gain
_REGISTERING = 1e-3  # one result with DuckDB
_PLANNING = 2e-3  # one block
_HOPELESS = 10  # even `always` declines what takes this long, if it is also 100 times DuckDB's time


class Scales:
    """The running account of one statement, over its stages."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.duckdb_seconds: dict[Block, float] = {}  # on one thread, for the operators lowered
        self.largest_input = 0
        self.spent = self._saved = 0.0

    def objection(self, plan: StatementPlan, replaced: Iterable[Block], replanned: int, last: bool) -> str:
        """Why a stage should not run, if there is a reason. `replanned` counts blocks to be planned on every run."""
        resources, program = self._request.resources, plan.program
        if large := next((step for step in program.steps if step.nbytes > resources.max_bytes), None):
            return f"a step would take {large.nbytes:,} bytes, which is more than memory allows"
        outputs = [part.rows for part in plan.parts if isinstance(part.rows, Output)]
        ours = program.seconds(resources.rates) + _PLANNING * replanned
        if not plan.whole:  # the statement's own rows must be made either way
            ours += sum(cost.handing_over(output.cells, len(output.schema)) for output in outputs)
            ours += _REGISTERING * len(plan.parts)
        threads = cost.duckdb_threads(self.largest_input, resources.settings.duckdb_threads)
        saved = sum(self.duckdb_seconds.pop(block, 0) for block in replaced) / threads
        self.spent += ours
        self._saved += saved
        if self._request.options.route == "auto":
            worse = self.spent > self._saved + (0 if last else _TOLERABLE_LOSS)
        else:
            worse = ours > max(_HOPELESS, 100 * saved)
        times = f"about {self._saved * 1e3:,.1f} ms against {self.spent * 1e3:,.1f} ms"
        return f"its inputs are so small or sparse that DuckDB should be faster ({times})" if worse else ""
