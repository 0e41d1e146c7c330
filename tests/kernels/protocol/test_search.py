"""A search gives what scoring every pair in float64 gives, on data that tempts the screen to drop a winner."""

import itertools

import numpy as np
import pytest

from einquery_kernels.cpu import CpuBackend
from einquery_kernels.ops.search import merge_nearest, merge_within, nearest, within
from einquery_kernels.ops.search.problem import Comparison, Metric, Outcome, Ranking, Search, Threshold
from support.backend_oracles import plain, scrambled
from support.gpu import open_cuda

BASES = Metric.INNER, Metric.SQUARED, Metric.COSINE
CLOSEST = Ranking(Metric.DISTANCE, True, False, False)
TESTS = {
    Outcome.LESS: np.less,
    Outcome.EQUAL: np.equal,
    ~Outcome.EQUAL: np.not_equal,
    ~Outcome.LESS: np.greater_equal,
}


@pytest.fixture(
    scope="module", params=["cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("off", "search_hmma_screen"))]
)
def backend(request):
    """On a GPU, with the screen that it would choose, and with the one for any card."""
    opened = CpuBackend() if request.param == "cpu" else open_cuda(request.param)
    yield opened
    opened.close()


def vectors(kind, rng, count, length):
    x = rng.normal(size=(count, length))
    match kind:
        case "clustered":
            return rng.normal(size=(5, length))[rng.integers(5, size=count)] + 2e-3 * x
        case "far":
            return x + 5000
        case "duplicates":
            return x[rng.integers(7, size=count) % count] * (1 + 2.0**-23 * rng.integers(2, size=x.shape[:1])[:, None])
        case "scales":
            return x * 10.0 ** rng.integers(-16, 17, (count, 1))
        case "roundings":  # every element is just short of the next float16, so that all errors have one sign
            return np.sign(x) * (1 + 2.0**-11 * rng.uniform(0.9, 1.1, (count, 1))) + 2.0**-14 * x
        case "irregular":
            for number, value in enumerate((0, np.nan, np.inf, -np.inf, 1e30, 1e-30)):
                x[3 * number + 1 :: 211, :: 1 + (0 < number < 5)] = value
    return x


def all_scores(probes, rows, ranking):
    def rounded(values):
        return values.astype(np.float32).astype(float) if ranking.rounded else values

    def line(y):
        if ranking.metric.base == Metric.SQUARED:
            squared = rounded(((x - y) ** 2).sum(1))
            return squared if ranking.metric == Metric.SQUARED else rounded(np.sqrt(squared))
        if ranking.metric == Metric.INNER:
            return rounded((x * y).sum(1))
        cosine = rounded(np.clip((x * y).sum(1) / np.sqrt(norms * (y * y).sum()), -1, 1))
        return cosine if ranking.metric == Metric.COSINE else rounded(1 - cosine)

    with np.errstate(all="ignore"):
        x = rows.astype(float)
        norms = (x * x).sum(1)
        return np.array([line(y) for y in probes.astype(float)])


class Case:
    def __init__(self, backend, probes, rows, ranking, present=True, numbers=None, keys=(), store=plain):
        self.backend, self.ranking, count = backend, ranking, len(rows)
        self.numbers = np.arange(count) if numbers is None else numbers
        present = np.broadcast_to(present, count)
        tests = tuple(Comparison(plain(backend, a), plain(backend, b), passes) for a, b, passes in keys)
        sides = store(backend, probes), store(backend, rows)
        self.search = Search(*sides, plain(backend, present), plain(backend, self.numbers), tests, ranking)
        self.scores = all_scores(probes, rows, ranking)
        self.counts = np.broadcast_to(present, self.scores.shape)
        for a, b, passes in keys:
            self.counts = self.counts & TESTS[passes](b, a[:, None])

    def check_nearest(self, k, result=None):
        got = self.backend.download((result or nearest(self.backend, self.search, k)).view)
        place = dict(zip(self.numbers.tolist(), itertools.count()))
        for scores, counts, own in zip(self.scores, self.counts, got, strict=True):
            keys = self.numbers, -scores if self.ranking.largest else scores, np.isnan(scores) != self.ranking.nan_first
            best = np.lexsort((*keys, ~counts))[: min(k, counts.sum())]
            found = [place[number] for number in own[: len(best), 1].astype(int).tolist()]
            assert own[len(best) :].tolist() == [[0, -1]] * (k - len(best))
            assert len(set(found)) == len(found)
            assert counts[found].all()
            np.testing.assert_allclose(own[: len(best), 0], scores[found], rtol=1e-11)
            np.testing.assert_allclose(scores[found], scores[best], rtol=1e-14, atol=1e-15 * (self.ranking.metric > 2))
            if self.ranking.rounded:
                assert found == best.tolist()

    def threshold(self, rank, skipped=(), reach=None):
        """Limits that fall clearly between two of each probe's scores, and the pairs that pass them."""
        sign, limits = -1 if self.ranking.largest else 1, []
        for scores in sign * self.scores:
            ordered = np.sort(scores[np.isfinite(scores)])
            gaps = np.flatnonzero(np.diff(ordered) > 1e-12 * np.abs(ordered[1:]))
            gaps = gaps[gaps >= rank]
            limits.append(sign * ordered[gaps[0] : gaps[0] + 2].mean() if len(gaps) else np.nan)
        limits, numbers = np.array(limits), np.arange(len(limits)) + 5
        passes = (sign * self.scores <= sign * limits[:, None]) | np.isnan(limits)[:, None]
        passes = (passes | (np.isnan(self.scores) & self.ranking.nan_first)) & self.counts
        numbers[list(skipped)], passes[list(skipped)] = -1, False
        return Threshold(plain(self.backend, limits), plain(self.backend, numbers), reach), passes

    def check_within(self, passes, result):
        got, (probes, rows) = self.backend.download(result.view), passes.nonzero()
        wanted = dict(zip(zip(self.numbers[rows], probes + 5, strict=True), self.scores[passes], strict=True))
        found = {(int(row), int(probe)): score for score, row, probe in got[1 : 1 + len(wanted)]}
        assert got[0].tolist() == [len(wanted), 0, 0]
        assert len(found) == min(len(wanted), len(got) - 1)
        assert not got[1 + len(wanted) :].any()
        np.testing.assert_allclose(list(found.values()), [wanted[pair] for pair in found], rtol=1e-11)


@pytest.mark.parametrize("kind", ["normal", "clustered", "far", "duplicates", "scales", "roundings", "irregular"])
def test_awkward_data(backend, kind):
    rng = np.random.default_rng(0)
    x = vectors(kind, rng, 1510, 40).astype(np.float32)
    probes, rows = x[:20], x[10:]
    for metric, largest in itertools.product(Metric, (False, True)):
        Case(backend, probes, rows, Ranking(metric, True, largest, largest != (metric == 3))).check_nearest(7)
    for metric, largest in itertools.product(BASES, (False, True)):
        case = Case(backend, probes, rows, Ranking(metric, False, largest, largest))
        case.check_nearest(3)
        threshold, passes = case.threshold(5)
        case.check_within(passes, within(backend, case.search, threshold, int(passes.sum()) + 3))


@pytest.mark.parametrize(
    ("probes", "rows", "length", "k"),
    [
        *((1, 1, 1, 1), (3, 5, 2, 9), (1, 70_001, 33, 10), (17, 257, 64, 1), (129, 3000, 65, 40), (300, 9000, 130, 2)),
        *((2, 40_000, 8, 1024), (3000, 16, 24, 1), (5, 700, 1600, 70)),
    ],
)
def test_sizes(backend, probes, rows, length, k):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(probes + rows, length))
    for dtype, metric in (np.float32, Metric.DISTANCE), (np.float64, Metric.COSINE_DISTANCE):
        own = x.astype(dtype)
        Case(backend, own[:probes], own[probes:], Ranking(metric, dtype == np.float32, False, False)).check_nearest(k)


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.7])
def test_awkward_small_masks_numbers_and_comparisons(backend, share):
    rng = np.random.default_rng(2)
    x, ids, groups = rng.normal(size=(5000, 12)).astype(np.float32), np.arange(5000), rng.integers(4, size=5000)
    x[2500:], probes = x[:2500], slice(0, 5000, 131)
    comparisons = [(ids[probes], ids, passes) for passes in TESTS] + [(groups[probes], groups, Outcome.EQUAL)]
    for keys in [(), *([each] for each in comparisons), comparisons[2::2]]:
        present, numbers = rng.random(5000) < share, rng.permutation(5000)
        Case(backend, x[probes], x, CLOSEST, present, numbers, keys).check_nearest(9)
        case = Case(backend, x[probes], x, Ranking(Metric.COSINE, False, True, True), present, numbers, keys)
        threshold, passes = case.threshold(30, skipped=[2])
        case.check_within(passes, within(backend, case.search, threshold, 2000))


def test_any_layout_and_type(backend):
    rng = np.random.default_rng(3)
    for dtype in ("float32", "float64", "float16", "int16") * 2:
        x = (9 * rng.normal(size=(612, 12))).astype(dtype)
        Case(backend, x[:12], x[12:], CLOSEST, store=lambda b, array: scrambled(b, rng, array)).check_nearest(4)


def test_a_vectors_cosine_with_itself_is_one(backend):
    x = np.random.default_rng(4).normal(size=(400, 203))
    case = Case(backend, x, x, Ranking(Metric.COSINE, False, True, True))
    assert backend.download(nearest(backend, case.search, 1).view)[:, 0].tolist() == [[1, n] for n in range(400)]


def test_all_pairs_in_several_panels_and_with_too_little_room(backend):
    x, ids = np.random.default_rng(5).normal(size=(9000, 3)).astype(np.float32), np.arange(9000) // 20
    keys = [(ids, ids[::20], Outcome.LESS)]
    case = Case(backend, x, x[::20], Ranking(Metric.SQUARED, False, False, False), keys=keys)
    threshold, passes = case.threshold(2, reach=ids)
    for room in (int(passes.sum()), 100):
        case.check_within(passes, within(backend, case.search, threshold, room))


def test_results_for_parts_of_the_rows_merge(backend):
    x, ids = vectors("duplicates", np.random.default_rng(6), 900, 9).astype(np.float32), np.arange(900)
    ranking = Ranking(Metric.SQUARED, False, False, False)
    whole, *parts = (
        Case(backend, x[:40], x, ranking, present) for present in (ids < 500, ids < 3, (ids > 2) & (ids < 500))
    )
    whole.check_nearest(6, merge_nearest(backend, [nearest(backend, p.search, 6).view for p in parts[::-1]], ranking))
    threshold, passes = whole.threshold(4)
    for room in (int(passes.sum()) + 9, 50, 2):
        whole.check_within(
            passes, merge_within(backend, [within(backend, p.search, threshold, room).view for p in parts])
        )
