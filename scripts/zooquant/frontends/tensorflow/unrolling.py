"""Inlines functions, resolves branches and unrolls loops into a linear sequence of nodes.

Nodes are yielded one at a time, and each is converted before the next is selected, so a
condition that depends only on shapes and constants is already folded when it is needed.
Any other condition gives one node, whose converter builds its branches or its loop.
"""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial

import onnx_ir as ir

from zooquant.errors import ZooError
from zooquant.frontends.control_flow import ControlFlowBuilder, Function
from zooquant.frontends.conversion import SourceNode, convert_nodes
from zooquant.frontends.tensorflow.common import OPERATORS
from zooquant.frontends.tensorflow.file import CALLS, Body, ModelFile, Node, Tensor, format_tensor_name
from zooquant.ir.builder import Builder
from zooquant.ir.graph import get_constant, get_name

type NodeGenerator[Result] = Generator[SourceNode, None, Result]
type Unroll = Callable[[list[str]], NodeGenerator[list[str]]]
TensorNames = dict[Tensor, str]
"""Maps each tensor of a body to its name in the unrolled graph."""

DEAD = ""  # the name of any tensor on a branch that is not taken
IDENTITY_OPERATORS = (
    "CheckNumerics", "EnsureShape", "Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient",
    "ReadVariableOp", "Snapshot", "StopGradient",
)  # fmt: skip
UNROLLED = (*CALLS, *IDENTITY_OPERATORS, "Enter", "LoopCond", "NextIteration", "Switch")
"""Operators that emit no node."""
VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
REDUNDANT_ATTRIBUTES = {
    "N",
    "U",
    "Index",
    "SrcT",
    "Truncate",
    "grad_a",
    "grad_b",
    "grad_x",
    "grad_y",
    "use_cudnn_on_gpu",
}
"""Attributes that the inputs imply. Numeric type attributes (names starting with T) are redundant too."""


@OPERATORS.register("Merge", "Exit", "If", "StatelessIf", "While", "StatelessWhile")
def convert_control_flow(builder: Builder, *inputs: ir.Value, build: Function) -> Sequence[ir.Value]:
    return build(inputs)


class Unroller:
    def __init__(self, builder: Builder, file: ModelFile, values: dict[str, ir.Value]) -> None:
        self.file, self.values = file, values
        self.name_counts = Counter(list(values))
        self.control_flow = ControlFlowBuilder(builder)

    def unroll_body(
        self, body: Body, fetches: Sequence[Tensor], feeds: TensorNames, scope: str = ""
    ) -> NodeGenerator[list[str]]:
        names = dict(feeds)
        for node in iter_required_nodes(body, fetches, feeds):
            if node.op == "Exit":
                if (node.name, 0) not in names:
                    names |= yield from self._unroll_v1_loop(body, body.get_loop_nodes(node), names, scope)
                continue
            inputs = [names[tensor] for tensor in node.inputs]
            if node.op == "Merge" and len(live := [key for key in inputs if key != DEAD]) == 1:
                outputs = live
            elif _is_dead(node, inputs, [names.get((key, 0)) for key in node.control_inputs]):
                outputs = [DEAD] * node.output_count
            elif node.op == "Merge":
                outputs = yield from self._merge_branches(body, node, names, scope)
            else:
                outputs = yield from self._unroll_node(node, inputs, scope)
            _record_outputs(names, node, outputs)
        return [names[tensor] for tensor in fetches]

    def _unroll_node(self, node: Node, inputs: list[str], scope: str) -> NodeGenerator[list[str]]:
        inner_scope = scope + node.name[: node.name.rfind("/") + 1]
        if node.op in IDENTITY_OPERATORS:
            return inputs
        if node.op in CALLS or node.op in self.file.functions:
            return (
                yield from self._inline_call(node.attributes["f"] if node.op in CALLS else node.op, inputs, inner_scope)
            )
        if node.op == "Switch":  # if the condition depends on the data, both branches run
            condition = self._evaluate_condition(inputs[1])
            return [DEAD if condition else inputs[0], DEAD if condition is False else inputs[0]]
        if node.op in ("If", "StatelessIf"):
            return (yield from self._unroll_if(node, inputs, scope, inner_scope))
        if node.op in ("While", "StatelessWhile"):
            test, update = (partial(self._inline_call, node.attributes[k], scope=inner_scope) for k in ("cond", "body"))
            body = self.file.get_function_body(node.attributes["body"])
            pairs = enumerate(zip(body.arguments, body.results, strict=True))
            invariants = {index for index, (x, y) in pairs if x == body.skip_identities(y)}
            return (yield from self._unroll_loop(node, test, update, inputs, invariants, scope))
        attributes = {k: value for k, value in node.attributes.items() if not _is_redundant_attribute(k, value)}
        if node.op in VARIABLES:
            attributes = {"value": self.file.read_variable(node.name), "shape": node.attributes.get("shape")}
        return (yield from self._emit_node(node, inputs, scope, attributes, node.output_count))

    def _emit_node(
        self, node: Node, inputs: list[str], scope: str, attributes: Mapping[str, object], output_count: int
    ) -> NodeGenerator[list[str]]:
        key = scope + node.name
        self.name_counts[key] += 1
        key += f"@{self.name_counts[key]}" if self.name_counts[key] > 1 else ""
        outputs = [format_tensor_name((key, index)) for index in range(output_count)]
        yield SourceNode(key, node.op, inputs, outputs, attributes)
        return outputs

    def _unroll_if(self, node: Node, inputs: list[str], scope: str, inner_scope: str) -> NodeGenerator[list[str]]:
        then_branch, else_branch = (
            partial(self._inline_call, node.attributes[key], scope=inner_scope)
            for key in ("then_branch", "else_branch")
        )
        if (condition := self._evaluate_condition(inputs[0])) is not None:
            return (yield from (then_branch if condition else else_branch)(inputs[1:]))

        def build(values: Sequence[ir.Value]) -> Sequence[ir.Value]:
            functions = self._create_function(then_branch), self._create_function(else_branch)
            return self.control_flow.build_if(values[0], *functions, values[1:])

        return (yield from self._emit_node(node, inputs, scope, {"build": build}, node.output_count))

    def _merge_branches(self, body: Body, node: Node, names: TensorNames, scope: str) -> NodeGenerator[list[str]]:
        switch, is_true_branch = body.find_branch_switch(node.inputs[0])
        inputs = [names[tensor] for tensor in (body[switch].inputs[1], *node.inputs[:: 1 if is_true_branch else -1])]
        attributes = {"build": lambda values: [self.control_flow.select_value(*values)]}
        return (yield from self._emit_node(node, inputs, scope, attributes, 1))

    def _unroll_loop(
        self, node: Node, test: Unroll, update: Unroll, variables: list[str], invariants: Collection[int], scope: str
    ) -> NodeGenerator[list[str]]:
        while should_continue := self._should_continue((yield from test(variables)), variables):
            variables = yield from update(variables)
        if should_continue is not None:
            return variables
        functions = self._create_function(test), self._create_function(update)
        build = partial(self.control_flow.build_loop, *functions, invariants=invariants)
        return (yield from self._emit_node(node, variables, scope, {"build": build}, len(variables)))

    def _create_function(self, unroll: Unroll) -> Function:
        def convert(inputs: Sequence[ir.Value]) -> list[ir.Value]:
            keys, results = list(map(get_name, inputs)), list[str]()
            self.values.update(zip(keys, inputs, strict=True))

            def iter_nodes() -> Iterator[SourceNode]:
                results.extend((yield from unroll(keys)))

            convert_nodes(self.control_flow.builder, iter_nodes(), OPERATORS, self.values)
            return [self.values[key] for key in results]

        return convert

    def _inline_call(self, function: str, inputs: list[str], scope: str) -> NodeGenerator[list[str]]:
        body = self.file.get_function_body(function)
        return (yield from self.unroll_body(body, body.results, dict(zip(body.arguments, inputs, strict=True)), scope))

    def _unroll_v1_loop(
        self, body: Body, nodes: dict[str, list[Node]], outer: TensorNames, scope: str
    ) -> NodeGenerator[TensorNames]:
        """TensorFlow 1: a loop variable passes Enter, Merge and Switch, then an Exit or the body and the Merge."""
        entered = {(node.name, 0): outer[node.inputs[0]] for node in nodes["Enter"]}
        merges, switches = nodes["Merge"], nodes["Switch"]
        loop_variables = [entered[merge.inputs[0]] for merge in merges]
        if DEAD in loop_variables:
            return {(node.name, 0): DEAD for node in nodes["Exit"]}
        condition = body[switches[0].inputs[1][0]].inputs
        next_values = [body[merge.inputs[1][0]].inputs[0] for merge in merges]

        def bind_variables(variables: list[str]) -> TensorNames:
            names = entered | {(merge.name, 0): key for merge, key in zip(merges, variables, strict=True)}
            return names | {(switch.name, side): names[switch.inputs[0]] for switch in switches for side in (0, 1)}

        def unroll_tensors(fetches: Sequence[Tensor], variables: list[str]) -> NodeGenerator[list[str]]:
            return self.unroll_body(body, fetches, bind_variables(variables), scope)

        switched = {(switch.name, 1): switch.inputs[0][0] for switch in switches}
        sources = [switched.get(body.skip_identities(tensor)) for tensor in next_values]
        invariants = {index for index, merge in enumerate(merges) if sources[index] == merge.name}
        test, update = partial(unroll_tensors, condition), partial(unroll_tensors, next_values)
        results = yield from self._unroll_loop(nodes["Exit"][0], test, update, loop_variables, invariants, scope)
        return {(node.name, 0): bind_variables(results)[node.inputs[0]] for node in nodes["Exit"]}

    def _evaluate_condition(self, key: str) -> bool | None:
        array = get_constant(self.values.get(key))
        return None if array is None else bool(array.item() if array.ndim == 0 else array.size)

    def _should_continue(self, condition: list[str], loop_variables: list[str]) -> bool | None:
        """Evaluates a loop condition. Returns None if it is not constant or a node of the loop failed to convert."""
        self.control_flow.count_iteration()
        return self._evaluate_condition(condition[0]) if all(key in self.values for key in loop_variables) else None


def iter_required_nodes(body: Body, outputs: Iterable[Tensor], inputs: Iterable[Tensor]) -> Iterator[Node]:
    """Yields the nodes between `inputs` and `outputs` in topological order. An Exit represents its whole loop."""
    known, seen = set(inputs), set[str]()
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, ready = stack.pop()
        if ready:
            yield body[tensor[0]]
        elif tensor not in known and tensor[0] not in seen:
            if tensor[0] not in body:
                raise ZooError(f"is incomplete: node '{tensor[0]}' is missing")
            node = body[tensor[0]]
            seen.add(node.name)
            predecessors = node.inputs + [
                (key, 0) for key in node.control_inputs if key in body and _is_effective_control_input(body, body[key])
            ]
            if node.op == "Exit":
                predecessors = [enter.inputs[0] for enter in body.get_loop_nodes(node)["Enter"]]
            stack += [(tensor, True), *((predecessor, False) for predecessor in reversed(predecessors))]


def _is_effective_control_input(body: Body, control: Node) -> bool:
    """A control input affects values only if it selects a branch or assigns to a variable."""
    source = body.get(body.skip_identities((control.name, 0))[0])
    return control.op.startswith("Assign") or (
        control.op == "Identity" and source is not None and source.op == "Switch"
    )


def _is_dead(node: Node, inputs: list[str], controls: list[str | None]) -> bool:
    return set(inputs) == {DEAD} if node.op == "Merge" else DEAD in inputs or DEAD in controls


def _record_outputs(names: TensorNames, node: Node, outputs: list[str]) -> None:
    """Records the node's output names. A nonexistent output gets a name that no node produces."""
    for index in range(node.output_count):
        names.setdefault(
            (node.name, index), outputs[index] if index < len(outputs) else format_tensor_name((node.name, index))
        )


def _is_redundant_attribute(key: str, value: object) -> bool:
    return key in REDUNDANT_ATTRIBUTES or (key.startswith("T") and value not in ("string", "complex"))
