# The demo zoo: toy models, trained on generated pictures of four shapes (examples/demo/).
# Any folder with a config.yaml is a zoo, and paths start there. docs/config.md lists every key.

defaults:                               # any model key; a model's own value wins
  targets: [tflite]
  preprocess:                           # pictures become (pixel * raw_scale / 255 - mean) / std
    channel_order: rgb
    raw_scale: 1
  calibration:
    data: examples/demo/data/calibration    # a folder, a list file, .npy, .npz or raw .bin files

models:
  classifier:
    model: examples/demo/models/classifier.onnx
    evaluation:
      data: examples/demo/data/evaluation
      labels: examples/demo/data/classes.txt    # lines of `path class`
      task: classification
    targets: [tflite, tflite-micro, ethos-u55, onnx, cv18xx]
    limits: {min_cosine: 0.99, max_metric_drop: 1.0}    # docs/reports.md explains the defaults

  classifier_int8:                      # already quantized, so it runs with its own scales, as target `source`
    model: examples/demo/models/classifier_int8.tflite
    reference: examples/demo/models/classifier.onnx     # its float twin, in any format
    evaluation: {data: examples/demo/data/evaluation, labels: examples/demo/data/classes.txt}

  detector:
    model: examples/demo/models/detector.onnx
    plugins: [examples/plugins/leaky_relu.py]   # LeakyRelu as a custom operator, for this model alone
    calibration: {samples: 24, method: mse}     # auto, the default, decides for itself
    evaluation:
      data: examples/demo/data/evaluation
      labels: examples/demo/data/boxes.csv      # or COCO JSON, or a folder of YOLO text files
      task: detection
      detection: {head: yolov3, anchors: [[18, 18]]}
    targets: [cv18xx]

  segnet:                               # Caffe, with pooling masks
    model: examples/demo/models/segnet.prototxt
    weights: examples/demo/models/segnet.caffemodel     # needed only if it is named otherwise
    plugins: [examples/plugins/unpooling.py]            # a custom operator with an integer kernel
    calibration: {method: minmax}
    evaluation:
      data: examples/demo/data/evaluation
      labels: examples/demo/data/masks.npz
      task: segmentation

  ssd:                                  # Paddle, with density_prior_box and multiclass_nms
    model: examples/demo/models/ssd.pdmodel
    calibration: {method: minmax}
    evaluation:
      data: examples/demo/data/evaluation
      labels: examples/demo/data/boxes.csv
      detection: {head: detection_output, classes: [-1, 0, 1, 2, 3]}    # its class 0 is the background

  beeps:                                # a streaming LSTM: each audio file is a sequence of frames
    model: examples/demo/models/beeps.onnx
    state: {h: next_h, c: next_c}       # input: the output that feeds it at the next step
    preprocess: {sample_rate: 8000, frame: 64, hop: 64}
    calibration: {data: examples/demo/data/beeps/calibration, method: minmax}
    evaluation:
      data: examples/demo/data/beeps/evaluation
      labels: examples/demo/data/beeps/labels   # for each file, an array with the label of each frame
      task: binary
      layer_samples: 4

  two_stage:                            # an Android NNAPI test spec, with its own data; `specs/**/*.mod.py` adds many
    model: examples/demo/models/two_stage.mod.py

tables:                                 # MindSpore Lite model lists, for target dpico
  - file: examples/demo/models.cfg
    models: examples/demo/models
    inputs: examples/demo/data
