"""The interpreter's programs, checked with no GPU by decoding and running their words in NumPy."""

import numpy as np
import pytest

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import encoding
from einquery_kernels.cuda.words import Words
from einquery_kernels.formula import MAX_INSTRUCTIONS, ROW_REDUCTIONS, Instruction, Op, formula_of
from einquery_kernels.ops.interpreter import opcodes
from einquery_kernels.ops.interpreter.launch import sources_of
from einquery_kernels.ops.interpreter.linker import Card
from einquery_kernels.ops.interpreter.opcodes import CELLS, IMMEDIATE, REVERSED, Code
from einquery_kernels.ops.interpreter.programs import NO_BYTECODE, plan_map, plan_reduce
from support.backend_oracles import ARITY, assert_close, evaluated, plain, random_array, reduced, scrambled

F64 = np.dtype(np.float64)
HOST = CpuBackend()
CARD = Card(sm_count=4, shared_limit=163 * 1024)
DECODED = list(opcodes.OPCODES)
FOLDS = {Op.ADD: "sum", Op.MUL: "sum", Op.MIN: "min", Op.MAX: "max"}
OPS = [Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.LT, Op.LE, Op.OR, Op.SELECT, Op.SELECT, Op.NEG, Op.TANH]


def offsets(words, position, index):
    total, rest = 0, np.asarray(index)
    while True:
        step, flags, extent, _ = words[position // 8 :][:4]
        rest, digit = np.divmod(rest, extent) if flags & encoding.TERM_DIVIDES else (rest, rest)
        total = total + (words[step // 8 + digit] if flags & encoding.TERM_IS_TABLE else digit * step)
        if not flags & encoding.TERM_HAS_NEXT:
            return total
        position += 32


def applied(op, *operands):
    return evaluated(formula_of((Op(op), *map(str, range(len(operands))))), np.broadcast_arrays(*operands))


def emulate(program, views, size):
    """A row's threads are one array here, so a scalar is a column and a vector has all the row's cells."""
    lanes, block_rows, blocks, shared = program.shape
    program_bytes, columns, rows, total_rows, steps, slot_bytes = program.counts
    assert lanes * block_rows % 32 == 0 and blocks * block_rows >= rows and shared <= CARD.shared_limit
    words, out, written = program.words, np.full(size, np.nan), np.zeros(size, int)
    position, step, slots, cells, truth = 0, 0, {}, None, None
    column = np.arange(min(lanes * program.cells, columns))
    while position < program_bytes:
        opcode, a, b, target = words[position // 8 :][:1].view(np.uint16).tolist()
        immediate, (code, form) = words[position // 8 + 1], DECODED[opcode]
        position += 16
        row = np.arange(rows)[:, None] + step * rows
        inside, row = row < total_rows, np.where(row < total_rows, row, 0)
        first = offsets(words, program_bytes, row)
        live, near = inside & (first + column < columns), np.minimum(column, columns - first - 1)
        x, y = (immediate.view(F64) if slot == IMMEDIATE else slots.get(slot) for slot in (a, b))
        result = None
        if code.name.startswith(("LOAD", "OUTPUT", "BY_FLOAT")) or code == Code.TEST_MASK:
            place, stride = offsets(words, immediate + 16, row), words[immediate // 8]
            if code in (Code.LOAD, Code.OUTPUT) and b & opcodes.TABLED_COLUMNS:
                place = place + words[stride // 8 + first + near]
            elif code not in (Code.LOAD_SCALAR, Code.OUTPUT_SCALAR):
                place = place + near * stride
            if code.name.startswith("OUTPUT"):
                chosen, values = (inside, x) if code == Code.OUTPUT_SCALAR else (live, cells)
                out[place[chosen] // 8] = np.broadcast_to(values, place.shape)[chosen]
                np.add.at(written, place[chosen] // 8, 1)
                continue
            x = views[a].buffer.array[views[a].offset + place // views[a].dtype.itemsize].astype(F64)
        if code == Code.NEXT:
            step, position = (step + 1, immediate) if step + 1 < steps else (0, position)
        elif code in (Code.LOAD, Code.LOAD_DENSE, Code.FETCH, Code.SPREAD):
            cells = np.broadcast_to(x, live.shape)
        elif code in (Code.TEST, Code.TEST_SCALAR, Code.TEST_MASK):
            truth = cells if code == Code.TEST else x
        elif code == Code.UNARY:
            cells = cells * cells if form == Op.MUL else applied(form, cells)
        elif code in (Code.BINARY, Code.BY_SCALAR, Code.BY_FLOAT64, Code.BY_FLOAT32):
            operands = (x, cells) if form >= REVERSED else (cells, x)
            cells = applied(form % REVERSED, *(truth, *operands)[3 - ARITY[form % REVERSED] :])
        elif code in (Code.SPILL, Code.LOAD_SCALAR):
            result = cells if code == Code.SPILL else x
        elif code == Code.SCALAR:
            operands = (truth, x, y) if form == Op.SELECT else (x, y)
            result = x if form == Op.CONSTANT else applied(form, *operands[: ARITY[form]])
        elif code == Code.ACCUMULATE:
            result = np.where(inside, applied(form, slots[target], cells), slots[target])
        else:
            empty = reduced(FOLDS[form], np.zeros(0), 0)
            own = np.where(live, cells * cells if form == Op.MUL else cells, empty)
            own = reduced(FOLDS[form], own.reshape(rows // program.cluster, -1), 1).repeat(program.cluster)
            result = applied(Op.ADD if form == Op.MUL else form, x, own[:, None])
        if result is not None:
            assert target + (8 * program.cells if code in (Code.SPILL, Code.ACCUMULATE) else 8) <= slot_bytes
            slots[target] = result
    assert (written == 1).all()
    return out


def random_case(seed, with_rows):
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.choice([1, 2, 3, 6, 35], rng.integers(1, 4))]
    if seed % 4 == 0:
        shape = [*shape[:1], int(rng.choice([130, 1031, 8300]))][:: int(rng.choice([1, 1, -1]))]
    arrays = [
        np.broadcast_to(random_array(rng, [n if rng.random() < 0.7 else 1 for n in shape], dtype), shape)
        for dtype in rng.choice(["f8", "f4", "?", "i1"], rng.integers(1, 5))
    ]
    formula = [Instruction(Op.INPUT, (), number) for number in range(len(arrays))]
    formula += [Instruction(Op.CONSTANT, (), 0.5), Instruction(Op.CONSTANT, (), 0)]
    for _ in range(rng.integers(1, 16)):
        op = [Op.ROW_MIN, Op.ROW_MAX][seed % 2] if with_rows and rng.random() < 0.2 else OPS[rng.integers(len(OPS))]
        arguments = [len(formula) - 1, *rng.integers(len(formula), size=0 if op in ROW_REDUCTIONS else ARITY[op] - 1)]
        formula.append(Instruction(op, tuple(int(n) for n in rng.permutation(arguments))))
    views = [scrambled(HOST, rng, array) if seed % 3 == 0 else plain(HOST, array) for array in arrays]
    return tuple(formula), arrays, views, int(rng.integers(len(shape) + 1))


def test_random_maps():
    planned = 0
    for seed in range(200):
        formula, arrays, views, row_modes = random_case(seed, with_rows=True)
        program = plan_map(CARD._replace(has_wide=seed % 8 == 0), formula, sources_of(views), F64, row_modes)
        if program is not NO_BYTECODE:
            planned += 1
            assert_close(
                emulate(program, views, arrays[0].size), evaluated(formula, arrays, row_modes).ravel(), label=seed
            )
    assert planned > 170


def test_random_reductions():
    for seed in range(150):
        formula, arrays, views, kept = random_case(seed, with_rows=False)
        reduction = ("sum", "min", "max", "sum", "sum")[seed % 5]
        expected = reduced(reduction, evaluated(formula, arrays), kept).ravel()
        program = plan_reduce(CARD, reduction, formula, sources_of(views), kept)
        partials = emulate(program, views, expected.size * program.splits).reshape(program.splits, -1)
        assert_close(reduced(reduction, partials.T, 1), expected, 1e-10, 1e-8, seed)


def test_a_norm_needs_no_vector_slot_however_its_products_are_ordered():
    rng = np.random.default_rng(0)
    arrays = np.broadcast_arrays(random_array(rng, (5, 1024), "f4"), random_array(rng, 1024))
    views = [plain(HOST, array) for array in arrays]
    root = (Op.SQRT, (Op.ADD, 1e-6, (Op.ROW_SUM, (Op.POW, "0", 2))))
    for tree in ((Op.MUL, "1", (Op.DIV, "0", root)), (Op.MUL, (Op.MUL, (Op.DIV, 1, root), "0"), "1")):
        program = plan_map(CARD, formula_of(tree), sources_of(views), F64, 1)
        assert program.tier == opcodes.Tier.LEAN and program.counts[-1] < 8 * CELLS
        assert_close(emulate(program, views, 5 * 1024), evaluated(formula_of(tree), arrays, 1).ravel())


def test_many_live_values_fit_shared_memory_or_are_refused():
    formula = [Instruction(Op.INPUT)] + [Instruction(Op.ADD, (number, 0)) for number in range(23)]
    formula += [Instruction(Op.SUB, (23 + number, 23 - number)) for number in range(MAX_INSTRUCTIONS - 24)]
    array = random_array(np.random.default_rng(0), (4, 5000))
    views, values = [plain(HOST, array)], evaluated(formula, [array])
    assert_close(emulate(plan_map(CARD, tuple(formula), sources_of(views), F64, 0), views, array.size), values.ravel())
    for kept, order in ((1, (0, 1)), (1, (1, 0))):
        views = [plain(HOST, array, order)]
        program = plan_reduce(CARD, "max", tuple(formula), sources_of(views), kept)
        assert_close(emulate(program, views, 4 * program.splits).reshape(-1, 4).max(axis=0), values.max(axis=1))
    with pytest.raises(OutOfMemory, match="shared memory"):
        plan_map(Card(4, 48 * 1024), tuple(formula), sources_of(views), F64, 0)


@pytest.mark.parametrize("extent", [2, 3, 7, 641, 2**16, 2**31 - 1, 2**32 + 1, 10**15 + 37])
def test_a_term_divides_exactly(extent):
    words = Words()
    words.add_terms([(extent, 1), (2, 0)])
    _, flags, _, magic = words.array().view(np.uint64).tolist()
    top = (2**63 - 1) // extent * extent
    for n in (0, extent - 1, extent, top - 1, top, 2**63 - 1):
        assert (2 * n * magic >> 64) >> (flags & 0xFF) == n // extent
