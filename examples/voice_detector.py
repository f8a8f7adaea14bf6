"""A voice detector from WAV files to C: python examples/voice_detector.py FOLDER_OF_16_KHZ_WAVS

The weights are Silero VAD's (Silero Team, MIT licence): pip install --no-deps silero-vad
"""

import sys
from importlib.metadata import distribution

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import edgequant as eq

FRAME, OVERLAP = 512, 64


class VoiceDetector(nn.Module):
    """From 32 ms of sound to the probability of speech. What it remembers is in its buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)
        for name, size in (("heard", OVERLAP), ("h", 128), ("c", 128)):
            self.register_buffer(name, torch.zeros(1, size), persistent=False)
        self.load_state_dict(
            load_file(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors"))
        )

    def forward(self, pcm: torch.Tensor) -> torch.Tensor:
        sound, self.heard = torch.cat([self.heard, pcm], 1), pcm[:, -OVERLAP:]
        x = torch.hypot(*self.stft_conv(F.pad(sound[:, None], (0, OVERLAP), "reflect")).chunk(2, 1))
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        self.h, self.c = self.lstm_cell(x[..., 0], (self.h, self.c))
        return self.final_conv(self.h.relu()[..., None])[..., 0].sigmoid()


if __name__ == "__main__":
    build = eq.compile(
        VoiceDetector().eval(), sys.argv[1], "cortex-m55", example_inputs=torch.zeros(1, FRAME), name="vad"
    )
    build.save("out/vad")
    print(build.report)
    print("\nIn firmware: vad_reset(arena). Then copy each 512 samples to VAD_INPUT_0_OFFSET, and vad_step(arena).")
