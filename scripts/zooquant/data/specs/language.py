"""Executes a spec, which is Python code, and collects its models and examples as test cases."""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from zooquant.data.signature import Array
from zooquant.data.specs import operands, variations
from zooquant.data.specs.cases import Case, Operation, SymmPerChannelQuantParams
from zooquant.data.specs.operands import Operand, Parameter, as_operand
from zooquant.data.specs.variations import AxisConverter, Variation, as_variation
from zooquant.errors import ARGUMENT_ERRORS, ZooError, wrap_parse_errors


class Model:
    def __init__(self, name: str | None = None) -> None:
        self.name, self.relaxed = name, False
        self.operations: list[tuple[str, list[Operand], list[Operand]]] = []
        self.operands: dict[Operand, None] = {}

    def Operation(self, op_type: str, *inputs: Any) -> Self:
        operands = [
            make_subgraph_reference("param", value) if isinstance(value, Model) else as_operand(value)
            for value in inputs
        ]
        self.operations.append((op_type, operands, []))
        return self.IdentifyInputs(*operands)

    def To(self, *outputs: Any) -> Self:
        self.operations[-1][2][:] = outputs[0] if isinstance(outputs[0], list | tuple) else outputs
        return self.IdentifyOutputs(*self.operations[-1][2])

    def IdentifyInputs(self, *used: Operand) -> Self:
        self.operands |= dict.fromkeys(used)
        return self

    IdentifyOutputs = IdentifyInputs

    def RelaxedExecution(self, relaxed: bool) -> Self:
        self.relaxed = relaxed
        return self

    def IntroducedIn(self, version: str | None) -> Self:
        return self

    def assign_names(self) -> dict[Operand, str]:
        """Makes operand names unique with a numeric suffix. Outputs have priority for the original name."""
        unique = _UniqueNameGenerator("", 1, (operand.name for operand in self.operands))
        names = {operand: unique(operand.name) for operand in sorted(self.operands, key=lambda o: o.role != "output")}
        return {operand: names[operand] for operand in self.operands}

    def to_case(self) -> Case:
        """The model without an example's data."""
        names = self.assign_names()
        operations = tuple(
            Operation(op_type, *(tuple(names[operand] for operand in side) for side in sides))
            for op_type, *sides in self.operations
        )
        tensors = {
            key: replace(operand.tensor, subgraph=operand.model and operand.model.to_case())
            for operand, key in names.items()
        }
        return Case(self.name or "", operations, tensors, self.relaxed)


class Example:
    """Data for a model, in every combination of one variation from each group."""

    def __init__(self, *feeds: Any, model: Model, name: str | None = None) -> None:
        self.model, self.name, self.must_fail = model, name, False
        self.distribution_tolerance: float | None = None
        self.feeds = [dict(feed) if isinstance(feed, dict) else {**feed[0], **feed[1]} for feed in feeds]
        self.groups: list[list[Variation]] = []

    def AddVariations(self, *group: Any, includeDefault: bool = True, defaultName: str | None = None) -> Self:
        self.groups.append([Variation(defaultName)] * includeDefault + list(map(as_variation, group)))
        return self

    def AddNchw(self, *changed: Operand, defaultName: str | None = "nhwc", **default: Any) -> Self:
        return self.AddVariations(("nchw", changed), defaultName=defaultName, **default)

    def AddRelaxed(self, isRelaxed: bool = True, **default: Any) -> Self:
        return self.AddVariations(variations.RelaxedModeConverter(isRelaxed), **default)

    def AddRelu(self, *changed: Operand, **default: Any) -> Self:
        return self.AddVariations(("relu", changed), **default)

    def AddAllActivations(self, *changed: Operand) -> Self:
        return self.AddVariations(*((word, changed) for word in variations.ACTIVATIONS), includeDefault=False)

    def AddAxis(self, axes: int | Iterable[int], *changed: Operand, **default: Any) -> Self:
        return self._add_axes(changed, ((axis, ()) for axis in _to_iterable(axes)), **default)

    def AddAllAxis(self, *changed: Operand) -> Self:
        return self.AddAxis(range(-_get_max_rank(changed), _get_max_rank(changed)), *changed, includeDefault=False)

    def AddAllPositiveAxis(self, *changed: Operand) -> Self:
        return self.AddAxis(range(_get_max_rank(changed)), *changed, includeDefault=False)

    def AddDims(self, ranks: int | Iterable[int], *changed: Operand, **default: Any) -> Self:
        origin, rank = _get_source_axis(changed), _get_max_rank(changed)
        others = [axis for axis in range(rank) if axis != origin]
        return self._add_axes(changed, ((origin, others[: rank - lower]) for lower in _to_iterable(ranks)), **default)

    def AddAllDims(self, *changed: Operand) -> Self:
        return self.AddDims(range(_get_max_rank(changed), 0, -1), *changed, includeDefault=False)

    def AddAllDimsAndPositiveAxis(self, *changed: Operand) -> Self:
        return self._add_all_axes(changed, (0,))

    def AddAllDimsAndAxis(self, *changed: Operand) -> Self:
        return self._add_all_axes(changed, (0, -_get_max_rank(changed)))

    def ExpectFailure(self) -> Self:
        self.must_fail = True
        return self

    def WithMultinomialDistributionTolerance(self, tolerance: float) -> Self:
        self.distribution_tolerance = tolerance
        return self

    def DisableLifeTimeVariation(self) -> Self:
        """Concerns only Android's own test runner."""
        return self

    def _add_all_axes(self, changed: Sequence[Operand], shifts: Sequence[int]) -> Self:
        pairs = itertools.combinations_with_replacement(range(_get_max_rank(changed)), 2)
        moves = ((axis + shift, range(dropped)) for dropped, axis in pairs for shift in shifts)
        return self._add_axes(changed, moves, includeDefault=False)

    def _add_axes(self, changed: Sequence[Operand], moves: Iterable[tuple[int, Sequence[int]]], **default: Any) -> Self:
        origin, rank = _get_source_axis(changed), _get_max_rank(changed)
        group = (AxisConverter(origin, axis, rank, dropped).Identify(changed) for axis, dropped in moves)
        return self.AddVariations(*group, **default)

    def iter_cases(self, stem: str, with_variations: bool = True) -> Iterator[Case]:
        names = self.model.assign_names()
        base = replace(
            self.model.to_case(), must_fail=self.must_fail, distribution_tolerance=self.distribution_tolerance
        )
        for feed in self.feeds:
            tensors = dict(base.tensors)
            for operand, key in names.items():
                if operand.role in ("input", "output"):
                    if operand not in feed:
                        raise ZooError(f"an example gives no values for '{key}'")
                    is_omitted = operand.role == "input" and not np.size(feed[operand]) and all(operand.tensor.dims)
                    tensors[key] = operand.tensor if is_omitted else operand.tensor.with_values(feed[operand])
            for combination in itertools.product(*self.groups if with_variations else ()):
                labels = (one.get_label() if one.name is None else one.name for one in combination)
                name = "_".join(filter(None, [stem, self.model.name, self.name, *labels]))
                case: Case | None = replace(base, name=name, tensors=tensors)
                with wrap_parse_errors(f"case '{name}'", *ARGUMENT_ERRORS):
                    for variation in combination:
                        case = case and variation.apply(case, names)
                if case:
                    yield case


def make_subgraph_reference(name: str, model: Model) -> Parameter:
    reference = Parameter(name, ("SUBGRAPH", []), 0)
    reference.model = model
    return reference


def load_cases(path: str | Path) -> list[Case]:
    """Executes the file."""
    with wrap_parse_errors(path, SyntaxError, *ARGUMENT_ERRORS):
        examples, unique = _execute_spec(Path(path)), _UniqueNameGenerator("_", 2)
        cases = [case for example in examples for case in example.iter_cases(Path(path).name.partition(".")[0])]
        if not cases:
            raise ZooError("none of its variations suits its examples")
    return [replace(case, name=unique(case.name)) for case in cases]


def load_base_cases(path: str | Path) -> list[Case]:
    """The examples of the spec's first model, without their variations. Executes the file."""
    with wrap_parse_errors(path, SyntaxError, *ARGUMENT_ERRORS):
        examples = _execute_spec(Path(path))
        return [
            case
            for each in examples
            if each.model is examples[0].model
            for case in each.iter_cases("", with_variations=False)
        ]


def load_example_inputs(path: str | Path, key: str) -> Array:
    """One input of the spec's first model, as a data set of its examples."""
    cases = load_base_cases(path)
    if key not in cases[0].select_tensors("input"):
        raise ZooError(f"its first model has no input '{key}'")
    return np.stack([case.tensors[key].get_real_values() for case in cases])


def _execute_spec(path: Path) -> list[Example]:
    models, examples = list[Model](), list[Example]()

    def add_model(name: str | None = None) -> Model:
        models.append(Model(name))
        return models[-1]

    def add_example(*feeds: Any, model: Model | None = None, name: str | None = None) -> Example:
        if not models:
            raise ZooError("an Example needs a Model before it")
        examples.append(Example(*feeds, model=model or models[-1], name=name))
        return examples[-1]

    vars(add_example)["SetVersion"] = lambda *_: None  # only labels tests
    classes = {
        key: kind
        for module in (operands, variations)
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, Operand | Variation)
    }
    scope = {
        **classes,
        **operands.CONSTANTS,
        "Model": add_model,
        "Example": add_example,
        "SubgraphReference": make_subgraph_reference,
        "SymmPerChannelQuantParams": SymmPerChannelQuantParams,
        "Configuration": SimpleNamespace(),
    }
    code = compile(path.read_bytes(), str(path), "exec")
    try:
        exec(code, scope)
    except (Exception, SystemExit) as error:  # a spec that exits must not end the others in its job
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is scope]
        raise ZooError(f"line {lines[-1]}: {error if isinstance(error, ZooError) else repr(error)}") from error
    if not any(example.feeds for example in examples):
        raise ZooError("the spec has no Example")
    return examples


class _UniqueNameGenerator:
    """Appends a counter to repeated names, and skips candidates in `reserved`."""

    def __init__(self, separator: str, first: int, reserved: Iterable[str] = ()) -> None:
        self.separator, self.first, self.reserved = separator, first, set(reserved)
        self.used_names, self.counters = set[str](), Counter[str]()

    def __call__(self, name: str) -> str:
        candidate = name
        while candidate in self.used_names or (candidate != name and candidate in self.reserved):
            candidate = f"{name}{self.separator}{self.first + self.counters[name]}"
            self.counters[name] += 1
        self.used_names.add(candidate)
        return candidate


def _to_iterable(values: int | Iterable[int]) -> Iterable[int]:
    return [values] if isinstance(values, int) else values


def _get_max_rank(changed: Iterable[Operand]) -> int:
    return max(len(operand.tensor.dims) for operand in changed)


def _get_source_axis(changed: Sequence[Operand]) -> int:
    """The operator's axis: the value of the INT32 operand, or else the last axis."""
    axes = [int(operand.tensor.reshape_values()) for operand in changed if operand.tensor.type == "INT32"]
    return (axes[-1] if axes else -1) % _get_max_rank(changed)
