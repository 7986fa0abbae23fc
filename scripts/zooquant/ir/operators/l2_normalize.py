"""Division by a Euclidean norm. It is one operator because its squares span too wide a range for integers."""

from zooquant.ir.operators import define

define(
    "L2Normalize",
    body="""(x, axes, gain, epsilon) => (y) {
        energy = ReduceSumSquare(x, axes)
        padded = Add(energy, epsilon)
        norm = Sqrt(padded)
        unit = Div(x, norm)
        y = Mul(unit, gain)
    }""",
)
