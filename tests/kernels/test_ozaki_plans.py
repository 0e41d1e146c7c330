"""The Ozaki scheme's constants, panels and choice, against Python's integers. No GPU is needed."""

import itertools
import math
import operator
import random
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from einquery_kernels.ops.contract import dgemm, direct, tiled
from einquery_kernels.ops.contract.fold import Axis, Fold
from einquery_kernels.ops.contract.ozaki import moduli, offers, panels
from einquery_kernels.ops.contract.ozaki.jobs import MOST_TERMS, STEP, TILE_N
from einquery_kernels.ops.contract.ozaki.panels import Shape
from einquery_kernels.ops.contract.ozaki.rates import Rates
from einquery_kernels.ops.contract.plans import Problem

F64 = np.dtype(np.float64)
H100 = {"arch": "sm_90a", "sm_count": 132, "slow_float64": False, "bandwidth": 3.35e12}
L4 = {"arch": "sm_80", "sm_count": 58, "slow_float64": True, "bandwidth": 3e11}


@pytest.mark.parametrize("count", moduli.COUNTS)
def test_every_sum_within_the_capacity_is_recovered(count):
    used, constants, rng = moduli.MODULI[:count], moduli.crt(count), random.Random(count)

    def joined(limbs):
        return sum(limb << moduli.LIMB_BITS * n for n, limb in enumerate(limbs))

    product, weights = joined(constants.product), [joined(limbs) for limbs in constants.weights]
    most = int(2 ** (moduli.capacity(count) / moduli.BIT))
    errors = [Fraction(f, 1 << 16) - Fraction(w, product) for f, w in zip(constants.fractions, weights, strict=True)]
    assert product == math.prod(used) == math.lcm(*used) and max(constants.fractions) < 1 << 16
    assert Fraction(most, product) + 255 * sum(map(abs, errors)) < 0.5
    for value in 0, 1, -1, most, -most, *(rng.randint(-most, most) for _ in range(100)):
        residues = [value % modulus for modulus in used]
        total, fraction = (sum(map(operator.mul, residues, x)) for x in (weights, constants.fractions))
        assert total - (fraction + (1 << 15) >> 16) * product == value


def test_a_float32_reciprocal_divides_every_weighed_sum_exactly():
    small = np.arange(1 << 20)
    for modulus, row in zip(moduli.MODULI, moduli.constants_table().reshape(-1, 8), strict=True):
        assert (np.floor(small * float(row.view(np.float32)[0])) == small // modulus).all()
        assert 255 * row[4:7].view(np.uint8).sum() + row[2:4].max() < 1 << 20


@pytest.mark.parametrize(
    "whole", [(1, 8192, 8192, 8192), (7, 300, 1000, 70), (1, 64, 65, 100_001), (1, 70_000, 64, 64)]
)
@pytest.mark.parametrize("room", [1 << 26, 1 << 29, 1 << 40])
def test_panels_fit_and_cover_the_product_once(whole, room):
    most = panels.largest_panel(Shape(*whole), room)
    parts = list(panels.panels(Shape(*whole), most))
    assert panels.workspace_bytes(most) <= room and most.terms <= MOST_TERMS
    assert len(set(parts)) == len(parts) and sum(math.prod(map(len, part)) for part in parts) == math.prod(whole)
    for runs, extent in zip(zip(*parts, strict=True), whole, strict=True):
        assert list(itertools.chain(*dict.fromkeys(runs))) == list(range(extent))
    assert not any(part.rows[0] % TILE_N or part.columns[0] % TILE_N or part.terms[0] % STEP for part in parts)


def best(card, m, n, k, measured=None, budget=16 << 30):
    probe = SimpleNamespace(rates=lambda variant: measured)
    tuning, pool = "on" if measured else "off", SimpleNamespace(budget=budget)
    device = SimpleNamespace(**card, tuning=tuning, pool=pool, part=lambda kind: probe)
    fold = Fold((Axis(m, k, 0, n),), (Axis(n, 0, 1, 1),), (Axis(k, 1, n, 0),), ())
    problem = Problem(fold, F64, F64, F64, "full", None, 16, 16, False)
    plans = (plan for family in (dgemm, direct, offers, tiled) for plan in family.plans(device, problem))
    return min(plans, key=lambda plan: plan.seconds).name


@pytest.mark.parametrize(
    ("card", "shape", "wanted"),
    [
        (H100, (2048, 2048, 2048), "dgemm"),
        (H100, (4096, 4096, 4096), "ozaki_wgmma"),
        (H100, (16384, 16384, 512), "dgemm"),
        (H100, (4096, 4096, 65536), "ozaki_wgmma"),
        (L4, (200, 200, 200), "tiled"),
        (L4, (600, 600, 600), "ozaki_mma"),
        (L4, (256, 8192, 8192), "ozaki_mma"),
        (L4, (32, 8192, 8192), "tiled"),
    ],
)
def test_the_choice_suits_the_card(card, shape, wanted):
    assert best(card, *shape).startswith(wanted)


def test_measured_rates_and_the_budget_overrule_the_nominal_choice():
    cube = 4096, 4096, 4096
    assert best(H100, *cube, Rates(4.4e11, 5e12)).startswith("dgemm")
    assert best(H100, 3072, 3072, 2048, Rates(2e11, 10e12)) == "ozaki_wgmma"
    assert best(L4, *cube, budget=1 << 29).startswith("tiled")
