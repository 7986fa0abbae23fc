"""Cuts audio files into frames, each of which is one step's input."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zooquant.config.preprocess import Preprocess
from zooquant.data.signature import Array, Input
from zooquant.errors import ZooError, wrap_parse_errors

FRAMES_PER_READ = 256
PCM_DTYPE = "int16"
MAX_AMPLITUDE = 16  # a float file may exceed full scale a little
UNKNOWN_LENGTH = 2**63 - 1


class AudioFramer:
    def __init__(self, input_spec: Input, preprocess: Preprocess | None) -> None:
        if not preprocess or not preprocess.sample_rate:
            raise ZooError("audio needs the model's sample rate, as in 'preprocess: {sample_rate: 16000}'")
        if preprocess.frame not in (None, input_spec.size):
            raise ZooError(f"preprocess.frame is {preprocess.frame}, but {input_spec} takes {input_spec.size} values")
        if np.dtype(input_spec.dtype).kind != "f" and input_spec.dtype != PCM_DTYPE:
            raise ZooError(f"audio needs a float or {PCM_DTYPE} input, but the model has {input_spec}")
        self.input_spec, self.sample_rate = input_spec, preprocess.sample_rate
        self.frame, self.hop = input_spec.size, preprocess.hop or input_spec.size

    def count_frames(self, path: Path) -> int:
        """Only whole frames count, but a file that is shorter than a frame is padded to one."""
        import soundfile  # loads a shared library, which other data does not need

        with wrap_parse_errors("invalid audio file", RuntimeError), open(path, "rb") as file:
            header = soundfile.info(file)
        if header.samplerate != self.sample_rate:
            raise ZooError(
                f"its sample rate is {header.samplerate} Hz, but preprocess.sample_rate is {self.sample_rate} Hz"
            )
        if header.frames == UNKNOWN_LENGTH:
            raise ZooError("its header has no length, as after encoding to a pipe; encode it again, to a file")
        if not header.frames:
            raise ZooError("holds no audio")
        return max(int(header.frames) - self.frame, 0) // self.hop + 1

    def iter_frames(self, path: Path) -> Iterator[Array]:
        """Channels are averaged. Float values are in -1..1."""
        import soundfile

        frame_count = self.count_frames(path)
        with wrap_parse_errors("invalid audio file", RuntimeError), open(path, "rb") as stream:
            file = soundfile.SoundFile(stream)
            for first in range(0, frame_count, FRAMES_PER_READ):
                length = (min(FRAMES_PER_READ, frame_count - first) - 1) * self.hop + self.frame
                file.seek(first * self.hop)
                block = file.read(length, "float32", always_2d=True, fill_value=0).mean(1)
                if (peak := np.abs(block).max()) > MAX_AMPLITUDE:
                    raise ZooError(f"its float samples reach {peak:.0f}, but full scale is 1; divide them by 32768")
                if self.input_spec.dtype == PCM_DTYPE:  # libsndfile would not scale a float file's values
                    block = (block * 2**15).round().clip(-(2**15), 2**15 - 1)
                block = block.astype(self.input_spec.dtype)
                for frame in np.lib.stride_tricks.sliding_window_view(block, self.frame)[:: self.hop]:
                    yield frame.reshape(self.input_spec.shape)
