"""What the kernels that read entries share with their launch code."""

from einquery_kernels.formula import Op

THREADS = 128
CELLS = 4  # entries that a thread computes at once
PREVIOUS = 255  # as an operand, the result of the instruction before; as a target, no slot
PLAIN_OPS = (Op.INPUT, Op.ADD, Op.MIN, Op.MAX, Op.MUL)  # of two inputs. INPUT stands for the second alone
