"""onnxruntime: its integer operators, and QDQ files that are verified in it."""

from zooquant.targets import BackendStep, Target

QDQ_FILE = "model.qdq.onnx"


class OnnxTarget(Target):
    steps = (BackendStep("verify_onnx", f"{__name__}.verify"),)
    is_verified = True
    resource_columns = ("file_bytes",)


TARGET = OnnxTarget
