"""Turns phonemes into a .wav file, with a Piper voice or with Kokoro.

    python examples/speak.py en_US-ljspeech-medium.onnx "həlˈoʊ wˈɜːld" -o hello.wav
    python examples/speak.py Kokoro/onnx/model.onnx "həlˈO wˈɜɹld" --voice Kokoro/voices/af.bin

A Piper voice has its .onnx.json file beside it. Kokoro has tokenizer.json one folder up. The model
decides how long the speech is, so one compiled Program speaks any text.
"""  # noqa: RUF002

import argparse
import json
import sys
import wave
from pathlib import Path

import numpy as np

import rocfuse

KOKORO_RATE, KOKORO_STYLE_SIZE = 24_000, 256


def looked_up(phonemes, table):
    if unknown := sorted(set(phonemes) - table.keys()):
        sys.exit(f"the model has no phoneme {', '.join(map(repr, unknown))}")
    return [table[phoneme] for phoneme in phonemes]


def piper_inputs(model, phonemes, speed):
    """The inputs and the sample rate. A pad follows the start mark and each phoneme."""
    config = json.loads(model.with_suffix(".onnx.json").read_text(encoding="utf-8"))
    marked = "_".join(f"^{phonemes}$")
    ids = [n for group in looked_up(marked, config["phoneme_id_map"]) for n in group]
    usual = config["inference"]
    inputs = {
        "input": np.int64([ids]),
        "input_lengths": np.int64([len(ids)]),
        "scales": np.float32(
            [usual["noise_scale"], usual["length_scale"] / speed, usual["noise_w"]]
        ),
    }
    return inputs, config["audio"]["sample_rate"]


def kokoro_inputs(model, phonemes, speed, voice):
    """A voice file has one style for each number of phonemes."""
    tokenizer = json.loads((model.parent.parent / "tokenizer.json").read_text(encoding="utf-8"))
    ids = looked_up(phonemes, tokenizer["model"]["vocab"])
    styles = np.fromfile(voice, "<f4").reshape(-1, 1, KOKORO_STYLE_SIZE)
    inputs = {
        "input_ids": np.int64([[0, *ids, 0]]),
        "style": styles[min(len(ids), len(styles) - 1)],
        "speed": np.float32([speed]),
    }
    return inputs, KOKORO_RATE


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("phonemes")
    parser.add_argument("-o", dest="output", default="speech.wav")
    parser.add_argument("--voice", type=Path, help="a voice file, which means the model is Kokoro")
    parser.add_argument("--speed", type=float, default=1.0)
    parser.add_argument("--arch", default="gfx942")
    parser.add_argument("--device", help="sim needs no GPU, but is slow")
    given = parser.parse_args(argv)

    if given.voice:
        inputs, rate = kokoro_inputs(given.model, given.phonemes, given.speed, given.voice)
    else:
        inputs, rate = piper_inputs(given.model, given.phonemes, given.speed)
    with rocfuse.compile(given.model, arch=given.arch) as program:
        samples = program.run(inputs, given.device)[0].ravel()
    with wave.open(given.output, "wb") as sink:
        sink.setparams((1, 2, rate, 0, "NONE", ""))
        sink.writeframes((samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    print(f"{given.output}: {samples.size / rate:.2f} s of speech")


if __name__ == "__main__":
    try:
        main()
    except (rocfuse.Error, OSError) as error:
        sys.exit(str(error))
