"""A hypothesis strategy for small random graphs of rank-4 tensors, in ONNX text."""

import numpy as np
from hypothesis import strategies as st

from support import make_normal

UNARY = ["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Identity", "LeakyRelu", "Softplus", "HardSigmoid", "Erf", "Softmax<axis=1>"]  # fmt: skip


class GraphBuilder:
    """Builds a graph of rank-4 tensors. Each method in `NODE_BUILDERS` returns one node's text and output shape."""

    def __init__(self, draw, shape):
        self.draw, self.shapes, self.lines, self.constants = draw, {"x": shape}, [], {}

    def draw_choice(self, *choices):
        return self.draw(st.sampled_from(choices))

    def draw_integers(self, count, low, high):
        return [self.draw(st.integers(low, high)) for _ in range(count)]

    def add_constant(self, values):
        self.constants[key := f"c{len(self.constants)}"] = values
        return key

    def add_random_constant(self, *shape):
        return self.add_constant(make_normal(*shape, seed=len(self.constants)))

    def build_unary(self, x, shape):
        return f"{self.draw_choice(*UNARY)}({x})", shape

    def build_clip(self, x, shape):
        return (
            f"Clip({x}, {self.add_constant(self.draw_choice(0.0, -1.0, 0.25))}, {self.add_constant(self.draw_choice(0.5, 6.0))})",
            shape,
        )

    def build_constant_arithmetic(self, x, shape):
        dims = self.draw_choice((), (1,), (shape[1], 1, 1), (shape[3],), (shape[2], 1), shape)
        constant = self.add_constant(np.abs(make_normal(*dims)) + np.float32(0.5))
        operator = self.draw_choice("Add", "Sub", "Mul", "Div", "Max", "PRelu")
        swap = operator not in ("Div", "PRelu") and self.draw_choice(False, True)
        return f"{operator}({constant}, {x})" if swap else f"{operator}({x}, {constant})", shape

    def build_binary(self, x, shape):
        broadcastable = [
            key for key, other in self.shapes.items() if all(n in (1, m) for n, m in zip(other, shape, strict=True))
        ]
        return (
            f"{self.draw_choice('Add', 'Mul', 'Sub', 'Max', 'Min', 'Sum', 'Mean')}({self.draw_choice(*broadcastable)}, {x})",
            shape,
        )

    def build_concat(self, x, shape):
        axis, other = (
            self.draw_choice(1, 2, 3),
            self.draw_choice(*(key for key in self.shapes if self.shapes[key] == shape)),
        )
        return f"Concat<axis={axis - 4}>({x}, {other})", tuple(
            n * (1 + (position == axis)) for position, n in enumerate(shape)
        )

    def draw_window(self, lengths):
        kernel, strides = [self.draw_integers(1, 1, min(n, 3))[0] for n in lengths], self.draw_integers(2, 1, 3)
        pads = [self.draw_integers(1, 0, size - 1)[0] for size in kernel * 2]
        lengths = [
            (n + pads[position] + pads[position + 2] - kernel[position]) // strides[position] + 1
            for position, n in enumerate(lengths)
        ]
        return f"kernel_shape={kernel}, strides={strides}, pads={pads}", kernel, lengths

    def build_conv(self, x, shape):
        (window, kernel, lengths), group = self.draw_window(shape[2:]), self.draw_choice(1, shape[1])
        channels = group * self.draw_choice(1, 2)
        bias = f", {self.add_random_constant(channels)}" if self.draw_choice(False, True) else ""
        weight = self.add_random_constant(channels, shape[1] // group, *kernel)
        return f"Conv<{window}, group={group}>({x}, {weight}{bias})", (shape[0], channels, *lengths)

    def build_conv_transpose(self, x, shape):
        kernel, group = self.draw_integers(2, 1, 3), self.draw_choice(1, shape[1])
        lengths = [2 * n + size - 2 for n, size in zip(shape[2:], kernel, strict=True)]
        weight = self.add_random_constant(shape[1], 2, *kernel)
        return f"ConvTranspose<strides=[2,2], group={group}>({x}, {weight})", (shape[0], 2 * group, *lengths)

    def build_pool(self, x, shape):
        window, _, lengths = self.draw_window(shape[2:])
        operator = self.draw_choice("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
        return f"{operator}{window}>({x})", (*shape[:2], *lengths)

    def build_global_pool(self, x, shape):
        return f"{self.draw_choice('GlobalAveragePool', 'GlobalMaxPool')}({x})", (*shape[:2], 1, 1)

    def build_batch_norm(self, x, shape):
        terms = ", ".join(self.add_random_constant(shape[1]) for _ in range(3))
        return f"BatchNormalization({x}, {terms}, {self.add_constant(np.arange(1.0, shape[1] + 1))})", shape

    def build_matmul(self, x, shape):
        columns = self.draw_choice(1, 3)
        return (
            f"MatMul({x}, {self.add_random_constant(*self.draw_choice((), (1,), (shape[1],)), shape[3], columns)})",
            (
                *shape[:3],
                columns,
            ),
        )

    def build_transpose(self, x, shape):
        order = self.draw(st.permutations(range(4)))
        return f"Transpose<perm={order}>({x})", tuple(shape[axis] for axis in order)

    def build_reshape(self, x, shape):
        shape = tuple(self.draw(st.permutations(shape)))
        return f"Reshape({x}, {self.add_constant(shape)})", shape

    def build_pad(self, x, shape):
        begins, ends = ([0, *self.draw_integers(3, 0, 1)] for _ in range(2))
        pads, mode = self.add_constant(begins + ends), self.draw_choice("constant", "edge")
        return f'Pad<mode="{mode}">({x}, {pads})', tuple(map(sum, zip(begins, shape, ends, strict=True)))

    NODE_BUILDERS = (build_unary, build_clip, build_constant_arithmetic, build_binary, build_concat, build_conv, build_conv_transpose, build_pool, build_global_pool, build_batch_norm, build_matmul, build_transpose, build_reshape, build_pad)  # fmt: skip


@st.composite
def graphs(draw):
    graph = GraphBuilder(draw, (draw(st.integers(1, 2)), *(draw(st.integers(1, 5)) for _ in range(3))))
    for index in range(draw(st.integers(1, 7))):
        x = graph.draw_choice(*reversed(list(graph.shapes)[-2:]))
        call, shape = graph.draw_choice(*GraphBuilder.NODE_BUILDERS)(graph, x, graph.shapes[x])
        graph.shapes[f"t{index}"] = shape
        graph.lines.append(f"t{index} = {call}")
    outputs = dict.fromkeys([f"t{index}", graph.draw_choice(*reversed(list(graph.shapes)[1:]))])
    return f"(float{list(graph.shapes['x'])} x) => ({','.join(outputs)}) {{ {' '.join(graph.lines)} }}", graph.constants
