"""Transcribes up to 30 seconds of English from a 16-bit WAV file. The spectrogram is made here.

splitserve serve --model openai/whisper-tiny
python examples/transcribe.py examples/speech.wav

speech.wav is from `espeak-ng -v en-us -s 140 -w speech.wav "The weather is nice today, so we will walk to the park."`
"""

import argparse
import wave

import numpy as np
import transformers
from numpy.typing import NDArray

from splitserve import Client, make_request
from splitserve.v1 import Request

RATE, LONGEST_SECONDS = 16000, 30
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def read_sound(file: str) -> NDArray[np.float64]:
    with wave.open(file) as sound:
        seconds = sound.getnframes() / sound.getframerate()
        if sound.getsampwidth() != 2 or not 0 < seconds <= LONGEST_SECONDS:
            raise SystemExit(f"{file} must have 16 bits a sample, and last at most {LONGEST_SECONDS} s")
        samples = np.frombuffer(sound.readframes(-1), "<i2").reshape(-1, sound.getnchannels()).mean(1) / 32768
    count = round(seconds * RATE)
    return np.fft.irfft(np.fft.rfft(samples) * (count / len(samples)), count)


def speech_request(model: str, samples: NDArray[np.float64]) -> Request:
    processor = transformers.AutoProcessor.from_pretrained(model)
    [features] = processor.feature_extractor(samples, sampling_rate=RATE).input_features
    return make_request(processor.tokenizer.encode(PROMPT, add_special_tokens=False), encoder_features=features.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--target", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    with Client(arguments.target) as client:
        print(client.generate(speech_request(client.model_info().model, read_sound(arguments.file))).beams[0].text)


if __name__ == "__main__":
    main()
