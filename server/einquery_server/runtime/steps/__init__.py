"""The steps of a tensor program, one file for each kind. `base.py` says what a new kind must define."""

from einquery_server.runtime.steps.attention import Attention
from einquery_server.runtime.steps.base import BOOL, FLOAT32, FLOAT64, INT64, KernelStep, Operand, Step, in_order
from einquery_server.runtime.steps.bins import Bins
from einquery_server.runtime.steps.contract import Contract
from einquery_server.runtime.steps.copy import Copy
from einquery_server.runtime.steps.entries import Sample, SegmentReduce
from einquery_server.runtime.steps.fallback import Fallback
from einquery_server.runtime.steps.gather import Gather
from einquery_server.runtime.steps.invert import Invert
from einquery_server.runtime.steps.map import Map
from einquery_server.runtime.steps.nth_least import NthLeast
from einquery_server.runtime.steps.ranges import Ranges
from einquery_server.runtime.steps.reduce import Reduce
from einquery_server.runtime.steps.search import Nearest, Within
from einquery_server.runtime.steps.select_entries import Concatenate, Nonzero, SegmentTopK
from einquery_server.runtime.steps.slots import Argument, Load, Slot
from einquery_server.runtime.steps.sparse_product import MaskedProduct, SparseProduct
from einquery_server.runtime.steps.top_k import TopK

__all__ = [
    "BOOL",
    "FLOAT32",
    "FLOAT64",
    "INT64",
    "Argument",
    "Attention",
    "Bins",
    "Concatenate",
    "Contract",
    "Copy",
    "Fallback",
    "Gather",
    "Invert",
    "KernelStep",
    "Load",
    "Map",
    "MaskedProduct",
    "Nearest",
    "Nonzero",
    "NthLeast",
    "Operand",
    "Ranges",
    "Reduce",
    "Sample",
    "SegmentReduce",
    "SegmentTopK",
    "Slot",
    "SparseProduct",
    "Step",
    "TopK",
    "Within",
    "in_order",
]
