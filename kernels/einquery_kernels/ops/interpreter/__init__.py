"""The interpreter of formulas, on which `copy`, `map` and `reduce` run whatever has no kernel of its own."""
