"""From a PyTorch model to firmware that prints its result in QEMU.

    python examples/firmware/run.py [cortex-m55 | cortex-m4] [FOLDER]

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, or their like.
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import edgequant as eq

HERE = Path(__file__).parent
LENGTH = 64
# QEMU's board, and the compiler's flags.
CORES = {
    "cortex-m55": ("mps3-an547", "-mcpu=cortex-m55 -mfloat-abi=hard"),
    "cortex-m4": ("mps2-an386", "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"),
}


def waves(count):
    """Noisy square, sawtooth and triangle waves, with their labels in that order."""
    labels, periods = torch.randint(3, (count,)), torch.empty(count, 1).uniform_(10, 24)
    phases = (torch.arange(LENGTH) / periods + torch.rand(count, 1)) % 1
    shapes = torch.stack([(phases < 0.5) * 2.0 - 1, 2 * phases - 1, 4 * (phases - 0.5).abs() - 1])
    return (shapes[labels, torch.arange(count)] + 0.05 * torch.randn(count, LENGTH))[:, None], labels


def trained():
    layers = nn.Conv1d(1, 8, 5), nn.ReLU(), nn.Conv1d(8, 16, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        samples, labels = waves(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(samples), labels).backward()
        optimizer.step()
    return model.eval()


def main(core="cortex-m55", folder="out/firmware"):
    machine, flags = CORES[core]
    torch.manual_seed(0)
    build = eq.compile(trained(), waves(100)[0], core, name="waves")
    build.save(folder)
    print(build.report, end="\n\n", flush=True)

    firmware, sources = Path(folder, "firmware.elf"), [HERE / "main.c", *Path(folder).glob("waves*.c")]
    link = ["-nostartfiles", f"-T{HERE / 'firmware.ld'}", "-o", firmware]
    subprocess.run(["arm-none-eabi-gcc", *flags.split(), "-O2", f"-I{folder}", *sources, *link], check=True)
    emulator = ["qemu-system-arm", "-M", machine, "-display", "none", "-semihosting", "-kernel", firmware]
    subprocess.run(emulator, stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
