"""Trains the demo's SegNet, whose structure is models/segnet.prototxt, and writes its caffemodel.

The result is checked in; run this only to change it. It needs envs/torch.txt and zooquant.
"""

import torch
from make_toys import CLASSES, HERE, train
from torch import nn

from zooquant.frontends.caffe.blobs import MESSAGES

WIDTHS = {"1": (3, 16), "2": (16, 16), "3": (16, 24), "4": (24, 24), "3_D": (24, 16), "2_D": (16, 16), "1_D": (16, 8)}


class SegNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict(
            {
                key: nn.Sequential(nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1]))
                for key, channels in WIDTHS.items()
            }
        )
        self.classifier = nn.Conv2d(8, CLASSES + 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        masks = []
        for key, block in self.blocks.items():
            if key.endswith("_D"):
                x = nn.functional.max_unpool2d(x, masks.pop(), 2)
            x = block(x).relu()
            if key in ("1", "2", "3"):
                x, mask = nn.functional.max_pool2d(x, 2, return_indices=True)
                masks.append(mask)
        return self.classifier(x)


if __name__ == "__main__":
    torch.manual_seed(0)
    loss = nn.CrossEntropyLoss(torch.tensor([0.3] + [1.0] * CLASSES))  # most pixels are background
    model = train(SegNet(), lambda logits, _, masks, __: loss(logits, masks), steps=1800)
    layers = {"classifier": list(model.classifier.parameters())}
    for key, (convolution, norm) in model.blocks.items():
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        layers[f"conv{key}"] = list(convolution.parameters())
        layers[f"bn{key}"] = [term.view(1, -1, 1, 1) for term in (gain, norm.bias - norm.running_mean * gain)]
    net = MESSAGES["Net"]()
    for name, blobs in layers.items():
        net.layer.add(name=name, blobs=[{"shape": {"dim": b.shape}, "data": b.ravel().tolist()} for b in blobs])
    (HERE / "models/segnet.caffemodel").write_bytes(net.SerializeToString())
