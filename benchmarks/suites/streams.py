"""Models with state, played in the file's runtime with its own state fed back.

vad is Silero VAD (Silero Team; `pip install --no-deps silero-vad`), on speech from espeak-ng with pauses and noise at
levels 25 dB apart: 12 streams of 8 seconds calibrate, and 8 others evaluate. causal is an untrained stack of dilated
convolutions with ring buffers, against the same network on the whole signal.
"""

import io
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import nn

import edgequant as eq
from benchmarks.case import Case
from benchmarks.results import Row
from examples.voice_detector import FRAME, OVERLAP, VoiceDetector

WORKLOADS = ("vad", "causal")
RATE, STEPS = 16_000, 250
VOICES = ["en-us", "en-gb+f3", "en-us+m3", "en-us+f2"]
FRAMES, STRETCH = 11_000, 1_000


def run(case: Case) -> Iterator[Row]:
    return _vad(case) if case.name == "vad" else _causal()


def _sqnr(exact: torch.Tensor, got: torch.Tensor) -> float:
    return float(20 * (exact.norm() / (exact - got).norm()).log10())


@torch.no_grad()
def _played(step: object, stream: torch.Tensor) -> torch.Tensor:
    return torch.cat([step(frame) for frame in stream])


def _vad(case: Case) -> Iterator[Row]:
    calibration, fresh = sounds(case.data, 0, 12), sounds(case.data, 1, 8)
    exact = torch.cat([_played(VoiceDetector().eval(), stream) for stream in fresh])
    for target in ("litert", "tflite-micro", "cortex-m55", "ethos-u55-128"):
        for precision in ("a8w8", "a16w8"):
            build = eq.compile(VoiceDetector().eval(), calibration, target, precision=precision)
            got = torch.cat([_played(build.stream(), stream) for stream in fresh])
            columns = {"Same decision %": 100 * float(((got > 0.5) == (exact > 0.5)).double().mean())}
            columns |= {"SQNR dB": _sqnr(exact, got), "The report's": build.report.sqnr_db}
            yield "Silero VAD", {"Target": target, "Precision": precision} | columns


def sounds(data: Path, seed: int, count: int) -> list[torch.Tensor]:
    random, length = np.random.default_rng(seed), OVERLAP + STEPS * FRAME
    words = [word for word in (data / "text/wikitext2_test_head.txt").read_text().split() if word.isalpha()]
    streams = []
    for _ in range(count):
        parts = []
        while sum(map(len, parts)) < length:
            first, voice = random.integers(len(words) - 5), random.choice(VOICES)
            parts += [np.zeros(random.integers(RATE // 2, 2 * RATE)), _speak(" ".join(words[first : first + 5]), voice)]
        noise = random.normal(0, 10 ** random.uniform(-3, -1.8), length)
        sound = (np.concatenate(parts)[:length] + noise) * 10 ** random.uniform(-1.25, 0)
        pcm = torch.from_numpy(np.rint(sound.clip(-1, 1) * 32767) / 32768).float()
        streams.append(pcm[OVERLAP:].reshape(STEPS, 1, FRAME))
    return streams


def _speak(words: str, voice: str) -> np.ndarray:
    spoken = subprocess.run(
        ["espeak-ng", "--stdout", "-v", voice], input=words.encode(), capture_output=True, check=True
    )
    samples, rate = soundfile.read(io.BytesIO(spoken.stdout))
    return np.interp(np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples)


class _Causal(nn.Conv1d):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, 16, 3, dilation=dilation)
        self.register_buffer("past", torch.zeros(1, channels, 2 * dilation))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.cat([self.past, x], 2)
        self.past = x[..., -self.past.shape[2] :]
        return F.conv1d(x, self.weight, self.bias, dilation=self.dilation)


def _causal() -> Iterator[Row]:
    torch.manual_seed(0)
    model = nn.Sequential(_Causal(4, 1), nn.ReLU(), _Causal(16, 2), nn.ReLU(), _Causal(16, 4)).eval()
    calibration, signal = torch.randn(12, 100, 1, 4, 1), torch.randn(1, 4, FRAMES)
    builds = {
        target: eq.compile(model, list(calibration), target) for target in ("litert", "tflite-micro", "cortex-m55")
    }
    with torch.no_grad():
        exact = model(signal)[0].T
    for target, build in builds.items():
        got = _played(build.stream(), signal.unsqueeze(3).movedim(2, 0))[..., 0]
        ends = {"First 1,000 frames": slice(STRETCH), "1,000 after the first 10,000": slice(-STRETCH, None)}
        yield (
            "Causal convolutions, SQNR dB",
            {"Target": target} | {k: _sqnr(exact[at], got[at]) for k, at in ends.items()},
        )
