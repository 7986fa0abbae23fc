"""Generates the demo's streaming model and its audio: a detector of 1 kHz beeps among noise and other tones.

A filter bank feeds an LSTM with random weights, whose last layer is fitted by logistic regression.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import soundfile

DIRECTORY = Path(__file__).parent
SAMPLE_RATE, FRAME, SIZE = 8000, 64, 16
BEEP_HZ, TONES_HZ = 1000, (500, 1000, 2000, 3000)
GRAPH = f"""<ir_version: 10, opset_import: ["": 21]>
beeps (float[1,1,{FRAME}] audio, float[1,1,{SIZE}] h, float[1,1,{SIZE}] c)
    => (float[1,1,1] probability, float[1,1,{SIZE}] next_h, float[1,1,{SIZE}] next_c) {{
    filtered = MatMul(audio, filters)
    bands = Relu(filtered)
    steps, next_h, next_c = LSTM<hidden_size={SIZE}>(bands, w, r, "", "", h, c)
    product = MatMul(next_h, readout)
    logit = Add(product, bias)
    probability = Sigmoid(logit)
}}"""
random = np.random.default_rng(0)


def make_clip(segment_count):
    """The audio, and for each frame whether it holds a beep."""
    segments = random.choice([0, BEEP_HZ, *TONES_HZ], segment_count)
    frequencies = segments.repeat(random.integers(6, 12, segment_count))
    phases = 2 * np.pi * np.cumsum(frequencies.repeat(FRAME)) / SAMPLE_RATE + random.uniform(0, 2 * np.pi)
    tones = np.sin(phases) * (frequencies.repeat(FRAME) > 0) * random.uniform(0.3, 0.6)
    return tones + random.normal(0, 0.05, len(tones)), frequencies == BEEP_HZ


def build_model(weights):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), key) for key, x in weights.items())
    return model


def compute_hidden_states(model, audio):
    evaluator, state = onnx.reference.ReferenceEvaluator(model), [np.zeros((1, 1, SIZE), np.float32)] * 2
    for frame in np.float32(audio).reshape(-1, 1, 1, FRAME):
        state = evaluator.run(["next_h", "next_c"], {"audio": frame, "h": state[0], "c": state[1]})
        yield state[0].ravel()


def fit_readout(features, labels):
    """Newton's method, with weight decay."""
    features = np.c_[features, np.ones(len(features))]
    weights, decay = np.zeros(SIZE + 1), np.eye(SIZE + 1)
    for _ in range(20):
        p = 1 / (1 + np.exp(-features @ weights))
        hessian = features.T * (p * (1 - p)) @ features + decay
        weights -= np.linalg.solve(hessian, features.T @ (p - labels) + decay @ weights)
    return {"readout": weights[:-1, None], "bias": weights[-1:]}


def main():
    angles = 2 * np.pi * np.outer(np.arange(FRAME), TONES_HZ) / SAMPLE_RATE
    weights = {
        "filters": np.hstack([np.cos(angles + quarter * np.pi / 2) for quarter in range(4)]) / 16,
        "w": np.tile(random.normal(0, 1.5, (1, 4 * SIZE, len(TONES_HZ))), 4),
        "r": random.normal(0, 0.1, (1, 4 * SIZE, SIZE)),
        "readout": np.zeros((SIZE, 1)),
        "bias": np.zeros(1),
    }
    model, clips = build_model(weights), [make_clip(8) for _ in range(30)]
    features = [state for audio, _ in clips for state in compute_hidden_states(model, audio)]
    weights |= fit_readout(features, np.concatenate([labels for _, labels in clips]))
    onnx.save(build_model(weights), DIRECTORY / "models/beeps.onnx")
    for split in ("calibration", "evaluation"):
        (directory := DIRECTORY / "data/beeps" / split).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            audio, labels = make_clip(8)
            soundfile.write(directory / f"{index}.flac", audio, SAMPLE_RATE)
            if split == "evaluation":
                (label_directory := directory.with_name("labels")).mkdir(exist_ok=True)
                np.save(label_directory / f"{index}.npy", labels)


if __name__ == "__main__":
    main()
