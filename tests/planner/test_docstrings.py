"""The examples in the planner's docstrings."""

import doctest
import importlib

import pytest

MODULES = ["execute.explain", "plan.einsum.equation", "plan.rules.group_rows", "plan.views", "tensor.scatter"]


@pytest.mark.parametrize("name", [*(f"einquery_server.{module}" for module in MODULES), "einquery_kernels.layout"])
def test_examples(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted
    assert not results.failed
