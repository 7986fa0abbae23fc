# yaml-language-server: $schema=config.schema.json
# Paths start in this directory. `zooquant inspect MODEL` prints an entry to paste at the end.

defaults:                               # any model key; a model's own value wins
  targets: [tflite]                     # others: onnx, cv18xx, nnapi, dpico

models:
  example:                              # a toy that tells four shapes apart; delete it and example/ when you like
    model: example/classifier.onnx
    preprocess:                         # images become (pixel * raw_scale / 255 - mean) / std
      {channel_order: rgb, raw_scale: 1, mean: [0, 0, 0], std: [1, 1, 1]}
    calibration:
      data: example/calibration         # a directory, a list file, .npy, .npz or raw .bin files
    evaluation:
      data: example/evaluation
      labels: example/classes.txt       # lines of `path class`
    limits: {min_cosine: 0.99, max_metric_drop: 1.0}    # the defaults are 0.9 and 2 points
