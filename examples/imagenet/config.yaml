# timm's ImageNet classifiers. README.md in this folder says how to get the models and add your images.

defaults:
  targets: [onnx]
  preprocess:
    short_side: 256
    interpolation: cubic
    channel_order: rgb
    raw_scale: 1
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
  calibration: {data: images/calibration, samples: 100}
  evaluation: {data: images/evaluation, labels: images/labels.txt, task: classification}

models:
  resnet18: {model: models/resnet18.a1_in1k.onnx}
  resnet50: {model: models/resnet50.a1_in1k.onnx}
  mobilenetv2: {model: models/mobilenetv2_100.ra_in1k.onnx}
  mobilenetv3_small: {model: models/mobilenetv3_small_100.lamb_in1k.onnx}
  mobilenetv3_large: {model: models/mobilenetv3_large_100.ra_in1k.onnx}
  efficientnet_b0: {model: models/efficientnet_b0.ra_in1k.onnx}
  efficientnet_lite0: {model: models/efficientnet_lite0.ra_in1k.onnx}
