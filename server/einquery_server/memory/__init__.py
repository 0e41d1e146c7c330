"""One budget for all the host memory of the process.

Code that is about to allocate in proportion to a user's data says so first:

    with memory.reserve(rows * 8, f"loading {name}"):
        column = read(name)

The reservation covers the block alone. What outlives it, such as a cached tensor or a result, needs no accounting,
because the budget measures the process. A cache joins with `Budget.add_cache`, and is then asked to give way.
"""

from einquery_server.memory.account import Account, expect, gather, more_for_duckdb, reserve, settle, waiting_at_most
from einquery_server.memory.budget import Budget, NoMemory
from einquery_server.memory.ledger import Usage

__all__ = [
    "Account",
    "Budget",
    "NoMemory",
    "Usage",
    "expect",
    "gather",
    "more_for_duckdb",
    "reserve",
    "settle",
    "waiting_at_most",
]
