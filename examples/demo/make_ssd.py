"""Trains the demo's SSD, whose priors come from density_prior_box, and writes it as a Paddle program.

The result is checked in; run this only to change it. It needs envs/torch.txt and zooquant.
"""

import struct
from typing import Any

import numpy as np
import torch
from make_toys import CELL, CLASSES, HERE, SIZE, make_conv_block, train
from torch import nn

from zooquant.frontends.paddle.protobuf_program import DENSE_TENSOR, FIELDS, MESSAGES
from zooquant.ir.operators.prior_box import generate_prior_boxes
from zooquant.ir.suppression import compute_iou

SIZES, DENSITIES, VARIANCES, PRIORS = [17.0, 24.0], [2, 1], [0.1, 0.1, 0.2, 0.2], 5
FLOAT32, FEED, FETCH = 5, 9, 10  # Paddle's VarType values


class Ssd(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 16, 2), (16, 24, 2), (24, 32, 2), (32, 32, 1)]
        self.blocks = nn.Sequential(
            *(make_conv_block(inputs, outputs, nn.ReLU(), stride) for inputs, outputs, stride in widths)
        )
        self.heads = nn.ModuleList(nn.Conv2d(32, PRIORS * values, 1) for values in (4, CLASSES + 1))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        features = self.blocks(x)
        return [head(features).permute(0, 2, 3, 1).unflatten(3, (PRIORS, -1)).flatten(1, 3) for head in self.heads]


def compute_loss(heads: list[torch.Tensor], labels: torch.Tensor, _: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    settings: Any = {"fixed_size": SIZES, "density": DENSITIES, "fixed_ratio": [1], "flatten_to_2d": True}
    priors = torch.tensor(generate_prior_boxes(np.full(2, SIZE // CELL), np.full(2, SIZE), **settings)[0])
    centres, sizes = boxes[:, None].chunk(2, -1)
    matched = torch.tensor(
        compute_iou(torch.cat([centres - sizes / 2, centres + sizes / 2], -1).numpy(), priors.numpy())
    )
    matched = matched > 0.5
    extents = priors[:, 2:] - priors[:, :2]
    offsets = torch.cat([(centres - priors[:, :2]) / extents - 0.5, (sizes / extents).log()], -1)
    box_loss = nn.functional.smooth_l1_loss(heads[0][matched], (offsets / torch.tensor(VARIANCES))[matched])
    return box_loss + 10 * nn.functional.cross_entropy(heads[1].mT, matched * (labels[:, None] + 1))


class ProgramWriter:
    def __init__(self) -> None:
        self.program, self.parameters = MESSAGES["Program"](), dict[str, bytes]()
        self.block = self.program.blocks.add(idx=0, parent_idx=-1)

    def add_variable(self, name: str, dims: Any = (), var_type: int = DENSE_TENSOR, persistable: bool = False) -> str:
        tensor = {"lod_tensor": {"tensor": {"data_type": FLOAT32, "dims": dims}}} if var_type == DENSE_TENSOR else {}
        self.block.vars.add(name=name, type={"type": var_type, **tensor}, persistable=persistable)
        return name

    def add_parameter(self, name: str, values: torch.Tensor) -> str:
        header = MESSAGES["Tensor"](data_type=FLOAT32, dims=values.shape).SerializeToString()
        self.parameters[name] = struct.pack("<IQIi", 0, 0, 0, len(header)) + header + values.detach().numpy().tobytes()
        return self.add_variable(name, values.shape, persistable=True)

    def add_op(self, op_type: str, inputs: dict[str, str], outputs: dict[str, str] | str, **attributes: Any) -> str:
        outputs = outputs if isinstance(outputs, dict) else {"Out": outputs}
        for name in sorted(set(outputs.values()) - {var.name for var in self.block.vars}):
            self.add_variable(name)
        sides = (
            [{"parameter": slot, "arguments": [name]} for slot, name in side.items()] for side in (inputs, outputs)
        )
        operator = self.block.ops.add(type=op_type, inputs=next(sides), outputs=next(sides))
        for name, value in attributes.items():
            if isinstance(value, list):
                field = f"{type(value[0]).__name__}s"
            else:
                field = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
            operator.attrs.add(name=name, type=FIELDS.index(field), **{field: value})
        return next(iter(outputs.values()))

    def add_convolution(self, x: str, layer: nn.Conv2d, name: str) -> str:
        weight, bias = self.add_parameter(f"{name}.w", layer.weight), self.add_parameter(f"{name}.b", layer.bias)
        window = {"strides": list(layer.stride), "paddings": list(layer.padding)}
        y = self.add_op("conv2d", {"Input": x, "Filter": weight}, {"Output": f"{name}.product"}, **window)
        return self.add_op("elementwise_add", {"X": y, "Y": bias}, name, axis=1)


def write_program(model: Ssd) -> None:
    writer = ProgramWriter()
    feed, fetch = writer.add_variable("feed", (), FEED, True), writer.add_variable("fetch", (), FETCH, True)
    x = image = writer.add_op("feed", {"X": feed}, writer.add_variable("image", [-1, 3, SIZE, SIZE]), col=0)
    for index, (layer, norm, _) in enumerate(model.blocks):
        y = writer.add_convolution(x, nn.utils.fuse_conv_bn_eval(layer, norm), f"conv{index}")
        x = writer.add_op("relu", {"X": y}, f"relu{index}")
    for name, head in zip(("offsets", "logits"), model.heads, strict=True):
        y = writer.add_op(
            "transpose", {"X": writer.add_convolution(x, head, f"{name}.conv")}, f"{name}.nhwc", axis=[0, 2, 3, 1]
        )
        writer.add_op("reshape", {"X": y}, name, shape=[0, -1, head.out_channels // PRIORS])
    layout = {"fixed_sizes": SIZES, "densities": DENSITIES, "fixed_ratios": [1.0], "variances": VARIANCES}
    priors = {"Boxes": "priors", "Variances": "variances"}
    writer.add_op("density_prior_box", {"Input": x, "Image": image}, priors, **layout, flatten_to_2d=True)
    coder_inputs = {"PriorBox": "priors", "PriorBoxVar": "variances", "TargetBox": "offsets"}
    writer.add_op("box_coder", coder_inputs, {"OutputBox": "boxes"}, code_type="decode_center_size")
    writer.add_op("transpose", {"X": writer.add_op("softmax", {"X": "logits"}, "softmax")}, "scores", axis=[0, 2, 1])
    limits = {"score_threshold": 0.05, "nms_top_k": 20, "keep_top_k": 10, "nms_threshold": 0.45}
    writer.add_op(
        "fetch",
        {"X": writer.add_op("multiclass_nms", {"BBoxes": "boxes", "Scores": "scores"}, "rows", **limits)},
        fetch,
        col=0,
    )
    (HERE / "models/ssd.pdmodel").write_bytes(writer.program.SerializeToString())
    (HERE / "models/ssd.pdiparams").write_bytes(b"".join(writer.parameters[name] for name in sorted(writer.parameters)))


if __name__ == "__main__":
    torch.manual_seed(0)
    write_program(train(Ssd(), compute_loss, steps=1200))
