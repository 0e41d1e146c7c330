"""The functions of two operands that the tiled pairs kernel can reduce. Each is symmetric."""

from einquery_kernels.formula import Op

# A reduction, the operation that joins the operands, and those that follow it. MUL among those squares.
DOUBLE = (
    (Op.ADD, Op.SUB, Op.MUL),
    (Op.ADD, Op.SUB, Op.ABS),
    (Op.MAX, Op.SUB, Op.ABS),
    (Op.MIN, Op.ADD),
    (Op.MAX, Op.ADD),
    (Op.MAX, Op.MUL),
    (Op.ADD, Op.MIN),
    (Op.ADD, Op.EQ),
)

# For operands that are float32 values. Rounding their float64 difference gives their float32 one, and so for squares.
SINGLE = (
    (Op.ADD, Op.SUB, Op.TO_FLOAT32, Op.MUL),
    (Op.ADD, Op.SUB, Op.TO_FLOAT32, Op.MUL, Op.TO_FLOAT32),
    (Op.ADD, Op.SUB, Op.TO_FLOAT32, Op.ABS),
)
