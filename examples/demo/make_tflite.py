"""Rebuilds the demo's classifier in TensorFlow, and lets TFLite's own converter quantize it.

The result is checked in; run this only to change it. It needs tensorflow, onnx and OpenCV.
"""

from pathlib import Path

import cv2
import numpy as np
import onnx
import tensorflow as tf

HERE = Path(__file__).parent
GRAPH = onnx.load(HERE / "models/classifier.onnx").graph
WEIGHTS = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in GRAPH.initializer}


def convolve(x: tf.Tensor, layer: str, stride: int = 1) -> tf.Tensor:
    weight = WEIGHTS[f"{layer}.weight"]
    padding = [[0, 0], *[[weight.shape[2] // 2] * 2] * 2, [0, 0]]
    if weight.shape[1] == 1:
        y = tf.nn.depthwise_conv2d(x, weight.transpose(2, 3, 0, 1), [1] * 4, "SAME")
    else:
        y = tf.nn.conv2d(tf.pad(x, padding), weight.transpose(2, 3, 1, 0), stride, "VALID")
    return tf.nn.bias_add(y, WEIGHTS[f"{layer}.weight_bias"])


@tf.function(input_signature=[tf.TensorSpec([1, 48, 48, 3], name="image")])
def classifier(image: tf.Tensor) -> tf.Tensor:
    """Tensors are named as in the ONNX file, so that the report can compare them."""
    x = tf.nn.max_pool2d(tf.nn.relu(convolve(image, "0.0", 2), "relu"), 2, 2, "VALID", name="max_pool2d")
    x = convolve(x, "2.0", 2)
    x = tf.multiply(x * tf.nn.relu6(x + 3), 1 / 6, "hardswish")
    inner = tf.nn.relu6(convolve(tf.nn.relu6(convolve(x, "3.0.0"), "hardtanh"), "3.1.0"), "hardtanh_1")
    x = tf.reduce_mean(tf.add(x, convolve(inner, "3.2.0"), "add"), [1, 2], name="view")
    return tf.matmul(x, WEIGHTS["6.weight"].T) + WEIGHTS["6.bias"]


if __name__ == "__main__":
    images = [cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) for file in sorted(HERE.glob("data/calibration/*.png"))]
    converter = tf.lite.TFLiteConverter.from_concrete_functions([classifier.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None] / np.float32(255)] for image in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (HERE / "models/classifier_int8.tflite").write_bytes(converter.convert())
