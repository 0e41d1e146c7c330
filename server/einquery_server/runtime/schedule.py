"""The order in which a program's steps run, with what they need, what they cost and how stats describe them."""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from cachetools import LRUCache

from einquery_server.runtime.cost import NOMINAL_CPU, NOMINAL_GPU, Work
from einquery_server.runtime.explain import layout_text
from einquery_server.runtime.space import Space
from einquery_server.runtime.steps import Argument, Fallback, KernelStep, Load, Operand, Slot, Step, in_order

SMALL_BYTES = 256 << 10  # a result up to this size comes back with its run; a larger one stays on its device

_BLOCK_PLANS_KEPT = 8


class Schedule:
    """Steps, each after its inputs. It holds no state of any run, so requests share it.

    A Fallback goes the way that is `known` for it, with no look at its flag. If `taken` is given, any other goes the
    way that this predicts, and its flag is kept to be checked. The rest wait for their flags.
    """

    def __init__(
        self,
        results: Sequence[Step],
        taken: Collection[Fallback] | None = None,
        known: Mapping[Fallback, bool] = MappingProxyType({}),
    ) -> None:
        self.results = tuple(results)
        self._taken, self._known = taken, known
        self.steps = in_order(results, inputs=self.inputs)
        fallbacks = [step for step in self.steps if isinstance(step, Fallback)]
        self.branches = {step: branch for step in fallbacks if (branch := self._branch(step))}
        self.flags = [step for step in self.branches if step not in known]  # the predicted Fallbacks
        self._has_fallbacks = bool(fallbacks)
        computed = [step for step in dict.fromkeys(results) if not isinstance(step, Slot)]
        self.slot_results = [step for step in results if isinstance(step, Slot)]
        self.small_results = [step for step in computed if step.nbytes <= SMALL_BYTES]
        self.large_results = [step for step in computed if step.nbytes > SMALL_BYTES]
        self.loads = [step for step in self.steps if isinstance(step, Load)]
        self.chunk_loads = [load for load in self.loads if load.most_bytes is not None]
        self.must_stream = any(load.nbytes > (load.most_bytes or 0) for load in self.chunk_loads)
        self.arguments = [step for step in self.steps if isinstance(step, Argument)]
        self.block_plans: LRUCache[Hashable, Any] = LRUCache(_BLOCK_PLANS_KEPT)  # by target and block options
        self.lock = threading.Lock()  # guards `block_plans`
        self._fallbacks: dict[Fallback, Schedule] = {}

    def inputs(self, step: Step) -> list[Step]:
        """The steps that must run before one. A Fallback's first is the one whose result it may pass on."""
        if isinstance(step, Fallback) and (branch := self._branch(step)):
            return [branch] if step in self._known else [branch, step.operands[1].step]
        return [operand.step for operand in step.operands]

    def predicting(self, taken: Collection[Fallback]) -> Schedule:
        return Schedule(self.results, taken) if self._has_fallbacks else self

    def dependents(self, steps: Iterable[Step]) -> set[Step]:
        """These steps, and all that read them at any remove."""
        found = set(steps)
        for step in self.steps:
            if not found.isdisjoint(self.inputs(step)):
                found.add(step)
        return found

    def of_fallback(self, step: Fallback) -> Schedule:
        """What runs if the step's flag turns out to be set."""
        if step not in self._fallbacks:
            self._fallbacks[step] = Schedule([step.fallback])
        return self._fallbacks[step]

    @cached_property
    def fetched(self) -> list[Operand]:
        """What comes back with a run's wait: the flags to check, and then the small results."""
        flags = (step.operands[1] for step in self.flags)
        return [*(Operand(flag.step, (), flag.offset) for flag in flags), *map(Operand.whole, self.small_results)]

    @cached_property
    def last_reads(self) -> dict[Step, list[Step]]:
        """For each step, those whose buffers nothing needs once it has been launched."""
        last_reader = {each: step for step in self.steps for each in self.inputs(step)}
        for kept in (*self.results, *(step.operands[1].step for step in self.flags)):
            last_reader.pop(kept, None)
        freed: dict[Step, list[Step]] = {step: [] for step in self.steps}
        for each, step in last_reader.items():
            freed[step].append(each)
        return freed

    @cached_property
    def peak_bytes(self) -> int:
        """The device memory that it needs to run whole, less kernels' scratch."""
        return self._peak({step: step.buffer_bytes for step in self.steps}, {})

    @cached_property
    def host_bytes(self) -> int:
        """What a whole run on the CPU allocates. Its inputs are on the host already."""
        spaces = {step: Space(step) for step in self.steps if isinstance(step, KernelStep)}
        scratch: dict[Step, int] = {step: space.host_scratch_bytes(space.extents) for step, space in spaces.items()}
        return self._peak({step: 0 if isinstance(step, Slot) else step.buffer_bytes for step in self.steps}, scratch)

    @cached_property
    def works(self) -> dict[Step, Work]:
        spaces = (Space(step) for step in self.steps if isinstance(step, KernelStep))
        return {space.step: space.work(space.extents) for space in spaces}

    @cached_property
    def kernel_work(self) -> Work:
        return Work.total(self.works.values())

    @cached_property
    def work(self) -> Work:
        """Of a whole run, with the upload of its arguments and the download of its results."""
        uploaded, downloaded = (sum(step.nbytes for step in steps) for steps in (self.arguments, self.results))
        around = Work(steps=len(self.works), bytes_uploaded=uploaded, bytes_downloaded=downloaded)
        return Work.total([around, self.kernel_work])

    @cached_property
    def longest_seconds(self) -> tuple[float, float]:
        """The nominal time of its slowest step, on a CPU and on a GPU."""
        on_cpu, on_gpu = (max(map(r.seconds, self.works.values()), default=0) for r in (NOMINAL_CPU, NOMINAL_GPU))
        return on_cpu, on_gpu

    @cached_property
    def descriptions(self) -> dict[Step, dict[str, Any]]:
        """What each step that stats show does, less where and how fast."""
        names: dict[Step, str] = {}
        described: dict[Step, dict[str, Any]] = {}
        for step in self.steps:
            if isinstance(step, Slot):
                names[step] = step.name or ("labels" if isinstance(step, Load) else "argument")
                if step.name:
                    layouts = [layout_text(step.modes)]
                    described[step] = {"op": "load", "tensor": step.name, "dtype": step.dtype.name, "layouts": layouts}
            elif isinstance(step, KernelStep):
                names[step] = f"t{len(names)}"
                described[step] = {
                    "op": step.op,
                    "tensor": names[step],
                    "inputs": [f"{names[operand.step]}[{', '.join(operand.names)}]" for operand in step.operands],
                    "shape": list(step.shape),
                    "dtype": step.dtype.name,
                    "layouts": [layout_text(operand.modes) for operand in step.operands],
                    **step.details(),
                }
            else:
                names[step] = names[self.inputs(step)[0]]
        return described

    def _peak(self, sizes: Mapping[Step, int], scratch: Mapping[Step, int]) -> int:
        live = peak = 0
        for step in self.steps:
            live += sizes[step]
            peak = max(peak, live + scratch.get(step, 0))
            live -= sum(sizes[each] for each in self.last_reads[step])
        return peak

    def _branch(self, step: Fallback) -> Step | None:
        is_set = self._known.get(step, None if self._taken is None else step in self._taken)
        return None if is_set is None else step.fallback if is_set else step.operands[0].step
