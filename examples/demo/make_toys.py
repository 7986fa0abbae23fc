"""Generates the demo zoo's labelled images and trains its toy models on them.

The results are checked in; run this only to change them. It needs envs/torch.txt.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

HERE = Path(__file__).parent
SIZE, CLASSES, CELL, ANCHOR = 48, 4, 8, 18


def draw_sample(rng: np.random.Generator) -> tuple[NDArray[np.uint8], int, NDArray[np.uint8], list[float]]:
    """Returns an RGB image of a disc, square, triangle or cross, and its class, mask and YOLO-format box."""
    label, radius = int(rng.integers(CLASSES)), int(rng.integers(7, 13))
    x, y = (int(coordinate) for coordinate in rng.integers(radius, SIZE - radius, 2))
    mask = np.zeros((SIZE, SIZE), np.uint8)
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if label == 0:
        cv2.circle(mask, (x, y), radius, 1, -1)
    elif label == 1:
        cv2.rectangle(mask, (left, top), (right, bottom), 1, -1)
    elif label == 2:
        cv2.fillPoly(mask, [np.array([(x, top), (left, bottom), (right, bottom)])], 1)
    else:
        cv2.line(mask, (left, y), (right, y), 1, 3)
        cv2.line(mask, (x, top), (x, bottom), 1, 3)
    background = cv2.resize(rng.integers(0, 130, (4, 4, 3), np.uint8), (SIZE, SIZE))
    image = np.where(mask[..., None], rng.integers(120, 256, 3, np.uint8), background)
    return image, label, mask * (label + 1), [value / SIZE for value in (x + 0.5, y + 0.5, *[2 * radius + 1] * 2)]


def make_training_set(count: int = 4096) -> list[torch.Tensor]:
    """Returns NCHW images in 0..1, classes, masks and boxes."""
    rng = np.random.default_rng(0)
    images, labels, masks, boxes = (
        torch.tensor(np.array(part)) for part in zip(*(draw_sample(rng) for _ in range(count)), strict=True)
    )
    return [images.permute(0, 3, 1, 2) / 255, labels, masks.long(), boxes.float()]


def train(model: nn.Module, loss: Callable[..., torch.Tensor], steps: int = 700) -> nn.Module:
    """`loss` takes the model's output, the classes, the masks and the boxes."""
    images, *targets = make_training_set()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for _ in range(steps):
        batch = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        loss(model(images[batch]), *(part[batch] for part in targets)).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def make_conv_block(
    inputs: int, outputs: int, activation: nn.Module, stride: int = 1, groups: int = 1, size: int = 3
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def train_classifier() -> nn.Module:
    inverted = Residual(
        make_conv_block(32, 64, nn.ReLU6(), size=1),
        make_conv_block(64, 64, nn.ReLU6(), groups=64),
        make_conv_block(64, 32, nn.Identity(), size=1),
    )
    model = nn.Sequential(
        *(make_conv_block(3, 16, nn.ReLU(), 2), nn.MaxPool2d(2), make_conv_block(16, 32, nn.Hardswish(), 2), inverted),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    )
    return train(model, lambda logits, labels, *_: nn.functional.cross_entropy(logits, labels))


def train_detector() -> nn.Module:
    """A YOLOv3 head with one anchor."""

    def compute_loss(head: torch.Tensor, labels: torch.Tensor, _: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        centres = boxes[:, :2] * SIZE / CELL
        cell_index = (torch.arange(len(head)), centres[:, 1].long(), centres[:, 0].long())
        cells, present = head.permute(0, 2, 3, 1), torch.zeros_like(head[:, 4]).index_put(cell_index, torch.ones(()))
        logistic = nn.functional.binary_cross_entropy_with_logits
        box_loss = (
            logistic(cells[cell_index][:, :2], centres % 1)
            + (cells[cell_index][:, 2:4] - (boxes[:, 2:] * SIZE / ANCHOR).log()).square().mean()
        )
        return (
            2 * box_loss
            + 10 * logistic(head[:, 4], present)
            + logistic(cells[cell_index][:, 5:], torch.eye(CLASSES)[labels])
        )

    widths = [(3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1)]
    layers = [make_conv_block(inputs, outputs, nn.LeakyReLU(0.1), stride) for inputs, outputs, stride in widths]
    return train(nn.Sequential(*layers, nn.Conv2d(32, 5 + CLASSES, 1)), compute_loss)


def write_images() -> None:
    rng, directory = np.random.default_rng(1), HERE / "data"
    for name in ("calibration", "evaluation"):
        shutil.rmtree(directory / name, ignore_errors=True)
        (directory / name).mkdir(parents=True)
    for index in range(32):
        cv2.imwrite(str(directory / f"calibration/{index:02}.png"), draw_sample(rng)[0][..., ::-1])
    images, labels, masks, boxes = zip(*(draw_sample(rng) for _ in range(100)), strict=True)
    names = [f"evaluation/{index:02}.png" for index in range(len(images))]
    for name, image in zip(names, images, strict=True):
        cv2.imwrite(str(directory / name), image[..., ::-1])
    (directory / "classes.txt").write_text(
        "".join(f"{name} {label}\n" for name, label in zip(names, labels, strict=True))
    )
    rows = (
        f"{name},{label},{','.join(f'{value:.5f}' for value in box)}\n"
        for name, label, box in zip(names, labels, boxes, strict=True)
    )
    (directory / "boxes.csv").write_text("image,class,cx,cy,w,h\n" + "".join(rows))
    np.savez_compressed(directory / "masks.npz", labels=np.array(masks))
    # MindSpore Lite's sample format: raw float32, NHWC.
    (images[0] / np.float32(255)).tofile(directory / "classifier.onnx.ms.bin")


if __name__ == "__main__":
    write_images()
    for train_model, output in ((train_classifier, "logits"), (train_detector, "head")):
        torch.manual_seed(0)
        simulator = torch.onnx.export(
            train_model(), (torch.zeros(1, 3, SIZE, SIZE),), input_names=["image"], output_names=[output]
        )
        for node in simulator.model.graph:  # the exporter records local paths here
            node.metadata_props.clear()
        simulator.save(HERE / f"models/{train_model.__name__.removeprefix('train_')}.onnx")
