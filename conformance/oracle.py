"""Runs inside tpu-mlir's environment: its interpreter, its chip simulator and its preprocessing."""

import json
import sys

import numpy as np


def interpret(module_file, inputs_file, *result_files):
    """Saves every tensor of a lowered module, for each sample."""
    import pymlir

    pymlir.set_mem_mode("value_mem")
    module, inputs = pymlir.module(), dict(np.load(inputs_file))
    module.load(module_file)
    for index, file in enumerate(result_files):
        for key, samples in inputs.items():
            set_input = module.set_tensor_from_int if samples.dtype == np.uint8 else module.set_tensor
            set_input(key, samples[index].astype(np.float32), samples[index].shape)
        module.invoke(False)  # do not dequantize
        tensors = module.get_all_tensor()
        integers = {key for key in tensors if module.get_tensor_qinfo(key).dtype == "I8"}
        np.savez(file, **{key: x.astype(np.int8) if key in integers else x for key, x in tensors.items()})


def simulate(model_file, inputs_file, *result_files):
    """Saves the outputs of a cvimodel on the instruction simulator, for each sample."""
    import pyruntime_cvi

    model, inputs = pyruntime_cvi.Model(model_file, output_all_tensors=False), dict(np.load(inputs_file))
    for index, file in enumerate(result_files):
        for tensor in model.inputs:
            tensor.data[:] = inputs[tensor.name][index].reshape(tensor.data.shape)
        model.forward()
        np.savez(file, **{tensor.name: np.array(tensor.data) for tensor in model.outputs})


def preprocess(cases_file, result_file):
    from utils.preprocess import preprocess

    results = []
    with open(cases_file) as file:
        for image, settings in json.load(file):
            preprocessor = preprocess()
            preprocessor.config(**settings)
            results.append(preprocessor.run(image))
    np.savez(result_file, *results)


if __name__ == "__main__":
    {"interpret": interpret, "simulate": simulate, "preprocess": preprocess}[sys.argv[1]](*sys.argv[2:])
