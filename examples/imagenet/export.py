"""Usage: export.py TIMM_NAME FILE"""

import sys

import timm
import torch

name, path = sys.argv[1:]
model = timm.create_model(name, pretrained=True).eval()
example = (torch.zeros(1, 3, 224, 224),)
torch.onnx.export(model, example, path, input_names=["input"], output_names=["logits"], external_data=False)
