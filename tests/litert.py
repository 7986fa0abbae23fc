"""Writes small TFLite files, and compares them with LiteRT's reference kernels."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import flatbuffers
import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from zooquant import frontends
from zooquant.config.source import ModelSource
from zooquant.ir.annotations import extract_table
from zooquant.ir.graph import to_source_layout
from zooquant.lowering import assemble_model
from zooquant.simulator.executor import Simulator
from zooquant.targets import load_target

SAME, VALID = 0, 1
RELU, RELU1, RELU6, TANH = 1, 2, 3, 4


@dataclass(eq=False)
class Tensor:
    """A graph input, unless it has `data` or a producer. LiteRT infers the shapes of operator outputs."""

    dtype: str = "float32"
    shape: tuple = ()
    scale: object = None
    zero_point: int = 0
    data: object = None
    axis: int = 0
    extra: dict = field(default_factory=dict)


def make_constant(values, dtype=None, scale=None, zero_point=0, axis=0):
    array = np.asarray(values)
    array = array.astype(dtype or {"i": "int32", "f": "float32"}[array.dtype.kind])
    return Tensor(array.dtype.name, array.shape, scale, zero_point, array, axis)


def make_operator(name, inputs, outputs, kind=None, **options):
    """`kind` is the options table's name without `Options`. Inputs that are not tensors become constants."""
    inputs = [x if x is None or isinstance(x, Tensor) else make_constant(x) for x in inputs]
    return name, inputs, outputs if isinstance(outputs, list) else [outputs], kind, options


@dataclass(eq=False)
class Subgraph:
    """The value of an option such as `bodySubgraphIndex`. All its tensors must declare their shapes."""

    inputs: list
    outputs: list
    operators: list


def make_variable(*shape, dtype="float32", scale=None, zero_point=0):
    return Tensor(dtype, shape, scale, zero_point, extra={"isVariable": True})


def build_model(*operators):
    """The file's bytes. Tensors without consumers are its outputs."""
    produced = [y for _, _, outputs, *_ in operators for y in outputs]
    consumed = list(dict.fromkeys(x for _, inputs, *_ in operators for x in inputs if x))
    inputs = [x for x in consumed if x not in produced and x.data is None and "isVariable" not in x.extra]
    file = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()], subgraphs=[])
    _add_subgraph(file, Subgraph(inputs, [y for y in produced if y not in consumed], operators))
    return serialize_model(file)


def _add_subgraph(file, subgraph):
    """Returns its index."""
    operators, index = subgraph.operators, len(file.subgraphs)
    consumed, produced = ([x for operator in operators for x in operator[side] if x] for side in (1, 2))
    inner = [x for *_, options in operators for x in options.get("inner", ())]
    tensors = list(dict.fromkeys(consumed + produced + inner + subgraph.inputs + subgraph.outputs))
    graph = schema.SubGraphT(tensors=[_add_tensor(file, x, f"t{n}") for n, x in enumerate(tensors)], operators=[])
    graph.inputs, graph.outputs = (list(map(tensors.index, side)) for side in (subgraph.inputs, subgraph.outputs))
    file.subgraphs.append(graph)
    for name, inputs, outputs, kind, options in operators:
        options = {key: _add_subgraph(file, x) if isinstance(x, Subgraph) else x for key, x in options.items()}
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        operator = schema.OperatorT(opcodeIndex=len(file.operatorCodes))
        operator.inputs, operator.outputs = ([tensors.index(x) if x else -1 for x in xs] for xs in (inputs, outputs))
        operator.intermediates = [tensors.index(x) for x in options.pop("inner", ())]
        if code == schema.BuiltinOperator.CUSTOM:
            operator.customOptions = list(options.get("raw") or flexbuffers.Dumps(options))
        elif kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            operator.builtinOptions = getattr(schema, f"{kind}OptionsT")(**options)
        file.operatorCodes.append(schema.OperatorCodeT(min(code, 127), name, 2 if name == "BROADCAST_TO" else 1, code))
        graph.operators.append(operator)
    return index


def serialize_model(file):
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _add_tensor(file, x, name):
    tensor = schema.TensorT(shape=list(x.shape), type=getattr(schema.TensorType, x.dtype.upper()), name=name)
    vars(tensor).update(x.extra)
    if x.scale is not None:
        scales = np.ravel(x.scale).tolist()
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=[int(x.zero_point)] * len(scales), quantizedDimension=x.axis
        )
    if x.data is not None:
        tensor.buffer = len(file.buffers)
        file.buffers.append(schema.BufferT(data=np.frombuffer(x.data.tobytes(), np.uint8)))
    return tensor


def convert_model(content, **settings):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "m.tflite").write_bytes(content)
        return frontends.convert_model(ModelSource(model=f"{directory}/m.tflite", **settings)).graph


def build_simulator(graph, target="tflite"):
    return Simulator(assemble_model(graph, extract_table(graph), load_target(target)))


def create_initial_state(graph):
    """The feeds that the first step of a sequence adds."""
    signature = frontends.get_signature(frontends.ImportedModel(graph), ModelSource(model="m.tflite"))
    return {state.name: state.create_initial_value() for state in signature.state}


def fix_bias_axis(content):
    """LiteRT refuses a bias that is quantized along an axis which it lacks, as in one published file."""
    file = schema.ModelT.InitFromPackedBuf(content)
    for tensor in file.subgraphs[0].tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    return serialize_model(file)


class Reference:
    def __init__(self, content, kernels=OpResolverType.BUILTIN_REF, keep_all=True):
        """Without `keep_all`, only the outputs are kept."""
        self.interpreter = Interpreter(
            model_content=fix_bias_axis(content),
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=keep_all,
        )
        self.interpreter.allocate_tensors()
        self.inputs = {
            details["name"] or f"tensor#{details['index']}": details for details in self.interpreter.get_input_details()
        }
        self.outputs = [details["name"] for details in self.interpreter.get_output_details()]
        graph = schema.ModelT.InitFromPackedBuf(content).subgraphs[0]
        produced = [
            int(index) for operator in graph.operators if operator.outputs is not None for index in operator.outputs
        ]
        self.produced = {
            (graph.tensors[index].name or b"tensor#%d" % index).decode(): index
            for index in produced
            if graph.tensors[index].type != schema.TensorType.RESOURCE
        }
        self.produced = {key: index for key, index in self.produced.items() if keep_all or key in self.outputs}

    def __call__(self, feeds):
        """Every operator's outputs. Variables keep their values between calls."""
        for key, details in self.inputs.items():
            self.interpreter.set_tensor(details["index"], feeds[key])
        self.interpreter.invoke()
        return {key: self.interpreter.get_tensor(index) for key, index in self.produced.items()}


def assert_bit_exact(simulator, reference, feeds):
    """On every tensor of the file, for stored inputs. Consecutive calls are the steps of a sequence."""
    values = ir.convenience.create_value_mapping(simulator.graph)
    state = {} if simulator.state else create_initial_state(simulator.graph)
    actual = simulator(state | {key: simulator.dequantize(key, stored) for key, stored in feeds.items()}, keep_all=True)
    for key, expected in reference(feeds).items():
        np.testing.assert_array_equal(to_source_layout(values[key], actual[key]), expected, key, strict=True)
