"""Runs a .tflite file in LiteRT. It imports nothing else, so that a verification process starts quickly."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

type IndexedTensors = Mapping[int, Any]


class LiteRtRuntime:
    """The reference kernels, which keep every tensor."""

    def __init__(self, content: bytes) -> None:
        self._interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        self._interpreter.allocate_tensors()

    def run(self, inputs: IndexedTensors, output_indices: Iterable[int]) -> IndexedTensors:
        _invoke(self._interpreter, inputs)
        # `get_tensor` refuses an empty tensor, such as the rows of a detector that found nothing.
        outputs = {item["index"]: item for item in self._interpreter.get_output_details() if 0 in item["shape"]}
        empty = {index: np.zeros(item["shape"], item["dtype"]) for index, item in outputs.items()}
        return {
            index: empty[index] if index in empty else self._interpreter.get_tensor(index) for index in output_indices
        }

    @classmethod
    def verify(
        cls, content: bytes, samples: Sequence[IndexedTensors], indices: Sequence[int]
    ) -> tuple[dict[str, Any], list[IndexedTensors]]:
        """Report columns, and the tensors for each sample. The file must run with the default delegates too."""
        default_interpreter = Interpreter(model_content=content)
        default_interpreter.allocate_tensors()
        _invoke(default_interpreter, samples[0])
        del default_interpreter
        runtime = cls(content)
        return {"verified": f"LiteRT {version('ai-edge-litert')}"}, [runtime.run(sample, indices) for sample in samples]


def verify_sequences(
    runtime_class: Any, content: bytes, sequences: Sequence[Sequence[IndexedTensors]], indices: Sequence[int]
) -> tuple[dict[str, Any], list[IndexedTensors]]:
    """`verify` with a new interpreter for each sequence, so that the file's variables start anew."""
    runs = [runtime_class.verify(content, samples, indices) for samples in sequences]
    return runs[0][0], [result for _, results in runs for result in results]


def _invoke(interpreter: Any, inputs: IndexedTensors) -> None:
    dtypes = {details["index"]: details["dtype"] for details in interpreter.get_input_details()}
    for index, array in inputs.items():  # a file may store int64 indices as int32
        interpreter.set_tensor(index, array.astype(dtypes[index]) if array.dtype == "int64" else array)
    interpreter.invoke()
