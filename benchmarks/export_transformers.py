"""Writes the models and samples for `beyond_classifiers.py --transformers DIRECTORY`.

It needs torch, onnxscript, timm and transformers, and not zooquant. The sentences come from Python's own help texts.
"""

import argparse
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

SENTENCE_LENGTH, CONTEXT_LENGTH, TRANSCRIPT_LENGTH = 48, 64, 20  # in tokens
CALIBRATION_COUNT, SPEECH_CALIBRATION_COUNT = 100, 8


def export_function(model: Any, function: Callable[..., Any], inputs: dict[str, Any], path: Path) -> None:
    """`function` computes one output with the weights of `model`, from one sample of each of `inputs`."""

    class Wrapper(torch.nn.Module):
        def forward(self, *arguments: Any) -> Any:
            return function(self.model, *arguments)

    wrapper = Wrapper()
    wrapper.model = model
    example = tuple(torch.as_tensor(array[:1]) for array in inputs.values())
    torch.onnx.export(wrapper.eval(), example, path, input_names=[*inputs], output_names=["y"], external_data=False)


def save_samples(arrays: dict[str, Any], prefix: Path, evaluation_count: int) -> None:
    """Disjoint calibration and evaluation samples, in a seeded random order."""
    order = np.random.default_rng(0).permutation(len(arrays["input_ids"]))
    calibration, evaluation = order[:CALIBRATION_COUNT], order[CALIBRATION_COUNT:][:evaluation_count]
    for suffix, rows in (("calibration", calibration), ("evaluation", evaluation)):
        np.savez(f"{prefix}.{suffix}.npz", **{key: array[rows] for key, array in arrays.items()})


def export_text_models(directory: Path) -> None:
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'()-]{30,300}\.", text)))
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), directory / "minilm.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    arrays = tokenizer(sentences, padding="max_length", truncation=True, max_length=SENTENCE_LENGTH)
    save_samples({key: np.array(rows) for key, rows in arrays.items()}, directory / "minilm", 300)

    ids = np.array(transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(" ".join(sentences)).input_ids)
    arrays = {"input_ids": ids[: len(ids) // CONTEXT_LENGTH * CONTEXT_LENGTH].reshape(-1, CONTEXT_LENGTH)}
    save_samples(arrays, directory / "distilgpt2", 50)
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    export_function(model, lambda m, x: m(x, use_cache=False).logits, arrays, directory / "distilgpt2.onnx")


def export_whisper(directory: Path, clips_path: str) -> None:
    """Also the float decoder, and the tokens that it decodes greedily from the float encoder's output."""
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager"
    )
    clips = [clip / 32768 for clip in np.load(clips_path).values()]
    features = processor.feature_extractor(clips, sampling_rate=16000, return_tensors="np").input_features
    np.savez(directory / "whisper.calibration.npz", input_features=features[:SPEECH_CALIBRATION_COUNT])
    np.savez(directory / "whisper.evaluation.npz", input_features=features)
    encoder = model.model.encoder
    export_function(encoder, lambda m, x: m(x)[0], {"input_features": features}, directory / "whisper.onnx")

    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = torch.tensor([processor.tokenizer.convert_tokens_to_ids(prompt)] * len(clips))
    states, cache, suppressed = encoder(torch.as_tensor(features))[0], None, model.generation_config.suppress_tokens
    while tokens.shape[1] < TRANSCRIPT_LENGTH:
        step = model(None, None, tokens[:, -1:] if cache else tokens, encoder_outputs=(states,), past_key_values=cache)
        step.logits[..., suppressed] = -torch.inf
        tokens, cache = torch.cat([tokens, step.logits[:, -1:].argmax(-1)], 1), step.past_key_values
    is_scored = ((tokens == processor.tokenizer.eos_token_id).cumsum(1) == 0)[:, :-1]  # by position of the prediction
    is_scored[:, : len(prompt) - 1] = False
    np.savez(directory / "whisper.transcripts.npz", tokens=tokens, is_scored=is_scored, suppressed=suppressed)
    print(*processor.batch_decode(tokens, skip_special_tokens=True), sep="\n")
    export_function(
        model,
        lambda m, x, ids: m(encoder_outputs=(x,), decoder_input_ids=ids, use_cache=False).logits,
        {"states": states, "tokens": tokens},
        directory / "whisper.decoder.onnx",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("clips", help="an .npz file with over 8 English clips, each an int16 array at 16 kHz")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    export_whisper(arguments.directory, arguments.clips)
    export_text_models(arguments.directory)
    deit = timm.create_model("deit_tiny_patch16_224.fb_in1k", pretrained=True)
    export_function(deit, lambda m, x: m(x), {"input": torch.zeros(1, 3, 224, 224)}, arguments.directory / "deit.onnx")
