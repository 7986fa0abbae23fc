"""Transcripts, alphabets and audio files, in the forms that tools write them."""

import numpy as np
import pytest
import soundfile

from zooquant.config.preprocess import Preprocess
from zooquant.data.audio import AudioFramer
from zooquant.data.signature import Input
from zooquant.data.transcripts import read_alphabet, read_transcripts
from zooquant.errors import ZooError

TEXTS = {"a 1.wav": '"Yes", she said; #1', "b.wav": "12 words"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("texts.txt", 'a 1.wav "Yes", she said; #1\n\n b.wav 12\N{NO-BREAK SPACE}words \n'),
        ("texts.tsv", 'a 1.wav\t"Yes", she said; #1\nb.wav\t12 words\n'),
        ("texts.tsv", 'a 1.wav\t"""Yes"", she said; #1"\n"b.wav"\t"12 words"\n'),
        ("texts.tsv", 'speaker\tpath\tsentence\tvotes\n7\ta 1.wav\t"Yes", she said; #1\t2\n8\tb.wav\t12 words\t\n'),
        ("texts.csv", 'a 1.wav,"""Yes"", she said; #1"\r\nb.wav,12 words\r\n'),
        ("texts.csv", 'Test set, 2024\nText;File\n"""Yes"", she said; #1";a 1.wav\n12 words;b.wav\n;\n'),
    ],
)
def test_transcript_forms(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert {key: str(text) for key, text in read_transcripts(tmp_path / name)} == TEXTS


@pytest.mark.parametrize("content", ["b.wav,one, two\n", "file,text\nb.wav,one, two\n", "b.wav\tone\t3.5\n"])
def test_an_ambiguous_text_column_is_refused(tmp_path, content):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(ZooError, match="has 3 columns"):
        list(read_transcripts(tmp_path / "texts.csv"))


@pytest.mark.parametrize("content", ["0\n \n#\n", "0 \n  \n#\t\n\n\n", "0 0\n  1\n# 2\n"])
def test_alphabet_forms(tmp_path, content):
    (tmp_path / "alphabet.txt").write_text(content)
    assert read_alphabet(tmp_path / "alphabet.txt") == ["0", " ", "#"]


def test_an_alphabet_of_digits_has_no_indices(tmp_path):
    (tmp_path / "alphabet.txt").write_text("0\n1\n2\n")
    assert read_alphabet(tmp_path / "alphabet.txt") == ["0", "1", "2"]


def read_frames(path, dtype):
    return list(AudioFramer(Input(name="x", dtype=dtype, shape=(4,)), Preprocess(sample_rate=8000)).iter_frames(path))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_an_int16_input_receives_pcm_values(tmp_path, subtype):
    pcm = np.array([-32768, -1, 1000, 32767], np.int16)
    soundfile.write(tmp_path / "a.wav", pcm / 2**15, 8000, subtype)
    np.testing.assert_array_equal(read_frames(tmp_path / "a.wav", "int16"), [pcm], strict=True)


def test_pcm_values_in_a_float_file_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", [0, 900.0], 8000, "FLOAT")
    with pytest.raises(ZooError, match="reach 900"):
        read_frames(tmp_path / "a.wav", "float32")
