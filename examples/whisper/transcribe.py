"""Transcribes a WAV file with Whisper. The decoder runs as a sequence, so both of its caches stay on the device.

    pip install '.[generate]' optimum-onnx
    optimum-cli export onnx --model openai/whisper-tiny --task automatic-speech-recognition-with-past whisper
    python examples/whisper/transcribe.py whisper speech.wav

Longer recordings are cut every 30 seconds, wherever that falls.
"""

import argparse
import json
import sys
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import stoker

RATE, WINDOW, HOP, SECONDS = 16_000, 400, 160, 30


def read_wav(path):
    """One channel at Whisper's rate, from PCM of any width."""
    with wave.open(str(path)) as file:
        channels, width, rate = file.getnchannels(), file.getsampwidth(), file.getframerate()
        data = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    data = data[: len(data) - len(data) % (channels * width)].reshape(-1, width)
    words = np.zeros((len(data), 4), np.uint8)
    words[:, 4 - width :] = data ^ 128 if width == 1 else data  # Only bytes are unsigned.
    sound = words.view("<i4").reshape(-1, channels).mean(1) / 2**31
    count = round(len(sound) * RATE / rate)
    return sound if rate == RATE or not count else np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound)


def mel_filters(bands):
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    return np.array(
        [np.interp(bins, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(bands)]
    )


def log_mel(sound, filters):
    padded = np.pad(np.pad(sound, (0, RATE * SECONDS - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] + 4) / 4


def decode(sequence, settings, language):
    """The tokens of the text, chosen greedily."""

    def logits_after(*tokens):
        return sequence.run({"input_ids": [tokens]})["logits"][0, 0]

    logits, prompt = logits_after(settings["decoder_start_token_id"]), [settings["no_timestamps_token_id"]]
    if settings.get("is_multilingual"):
        languages = settings["lang_to_id"]
        spoken = languages[f"<|{language}|>"] if language else max(languages.values(), key=logits.__getitem__)
        prompt = [spoken, settings["task_to_id"]["transcribe"], *prompt]
    for token in prompt:
        logits = logits_after(token)
    logits[settings["begin_suppress_tokens"]] = -np.inf
    while sequence.length < settings["max_length"]:
        logits[settings["suppress_tokens"]] = logits[settings["no_timestamps_token_id"] :] = -np.inf
        if (token := int(logits.argmax())) == settings["eos_token_id"]:
            return
        yield token
        logits = logits_after(token)


def transcribe(folder, sound, language, **options):
    settings = json.loads((folder / "generation_config.json").read_text())
    if language and f"<|{language}|>" not in settings.get("lang_to_id", ["<|en|>"]):
        sys.exit(f"The model does not know the language '{language}'.")
    filters = mel_filters(json.loads((folder / "config.json").read_text())["num_mel_bins"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    shapes = {"input_features": (1, len(filters), RATE * SECONDS // HOP)}
    encoder = stoker.build(folder / "encoder_model.onnx", shapes=shapes, **options)
    decoder = stoker.build(folder / "decoder_model_merged.onnx", state="auto", logits="last", **options)
    sequence = decoder.create_sequence(capacity=1500)  # Its cache for the encoder's result is the longer one.
    for start in range(0, len(sound), RATE * SECONDS):
        heard = encoder.run({"input_features": log_mel(sound[start : start + RATE * SECONDS], filters)})
        sequence.reset({"encoder_hidden_states": heard["last_hidden_state"]})
        yield tokenizer.decode(list(decode(sequence, settings, language))).strip()


def main():
    parser = argparse.ArgumentParser(description="Transcribes a WAV file with an exported Whisper.")
    parser.add_argument("folder", type=Path, help="optimum's export")
    parser.add_argument("wav", type=Path)
    parser.add_argument("--language", help="such as en; by default the model decides")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    try:
        sound = read_wav(given.wav)
        for text in transcribe(given.folder, sound, given.language, device=given.device, precision=given.precision):
            print(text, flush=True)
    except (wave.Error, EOFError) as error:
        sys.exit(f"'{given.wav}' is not a WAV file of integer PCM ({error}). Convert it: ffmpeg -i IN OUT.wav")
    except (OSError, stoker.StokerError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
