"""A model's C, compiled for a Cortex-M core and run in QEMU, which counts instructions and not cycles."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from edgequant._errors import Error

from .arena_image import CModel
from .tools import HARNESS, Workshop

_GCC, _SIZE, _QEMU = "arm-none-eabi-gcc", "arm-none-eabi-size", "qemu-system-arm"
_INSTALL = "On Debian 12 or later, install gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm"
_LIBRARIES = "-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections"
_LOOP_INSTRUCTIONS = 2_000_000  # Those of the loop that the harness times, to learn the counter's rate.
_HARNESS_BYTES = 1 << 17


@dataclass(frozen=True)
class Board:
    machine: str
    memory: int  # The address of its largest memory,
    memory_bytes: int
    counter: int  # and that of its FPGA's free-running counter.
    flags: str


BOARDS = {
    "cortex-m3": Board("mps2-an385", 0x21000000, 16 << 20, 0x40028018, "-mcpu=cortex-m3"),
    "cortex-m4": Board(
        "mps2-an386", 0x21000000, 16 << 20, 0x40028018, "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
    ),
    "cortex-m55": Board("mps3-an547", 0x60000000, 256 << 20, 0x49302018, "-mcpu=cortex-m55 -mfloat-abi=hard"),
}


@dataclass(frozen=True)
class BoardRun:
    outputs: list[np.ndarray]
    instructions: int
    stack_bytes: int
    by_layer: list[int]


def board_obstacle(core: str) -> str | None:
    """Why C cannot be run on the core here, if it cannot."""
    tools = {tool: shutil.which(tool) for tool in (_GCC, _SIZE, _QEMU)}
    if missing := [tool for tool, path in tools.items() if not path]:
        return f"there is no {' or '.join(missing)}. {_INSTALL}"
    return _fault_of(BOARDS[core], *tools.values())


@cache
def _fault_of(board: Board, gcc: str, size: str, qemu: str) -> str | None:
    workshop = Workshop(b"#include <stdint.h>\nvoid _start(void) {}\n")
    try:
        workshop.run("compile for it", gcc, *board.flags.split(), *_LIBRARIES, "model.c")
        workshop.run("start", qemu, "-M", f"{board.machine},help")
    except Error as error:
        return f"{str(error).splitlines()[0].rstrip('.')}. {_INSTALL}"
    return None


class BoardProgram:
    """With `layers`, the file's trace macro also counts the instructions of each, which adds a few to the whole."""

    def __init__(self, model: CModel, core: str, *, layers: int = 0, compiler: Sequence[str] = (_GCC, "-O2")) -> None:
        self._model, self._core, self._layers, self._workshop = model, core, layers, Workshop(model.source)
        self._board = board = BOARDS[core]
        self._flags = ["-mthumb", *board.flags.split(), "-ffunction-sections", "-fdata-sections"]
        trace = ["-include", HARNESS / "trace.h", f"-D{model.name.upper()}_TRACE=HARNESS_TRACE"] if layers else []
        self._workshop.run("compile the model", *compiler, *self._flags, *trace, "-c", "model.c", "-o", "model.o")
        self._link("alone.elf", f"-Wl,-e,{model.name}_run")
        text, data = self._workshop.run("measure the model", _SIZE, "alone.elf").splitlines()[1].split()[:2]
        self.flash_bytes = int(text) + int(data)
        self.fits = self.flash_bytes + model.arena_bytes + _HARNESS_BYTES <= board.memory_bytes
        definitions = [*model.definitions, f"-DLAYERS={layers}", f"-DCOUNTER={board.counter}"]
        script = f"-T{HARNESS / 'board.ld'}", f"-Wl,--defsym=BASE={board.memory}"
        self._link("firmware.elf", "-O2", *definitions, *script, HARNESS / "board.c")

    def _link(self, name: str, *more: object) -> None:
        self._workshop.run("link the model", _GCC, *self._flags, *_LIBRARIES, *more, "model.o", "-o", name)

    def __call__(self, inputs: Sequence[np.ndarray]) -> BoardRun:
        folder = self._workshop.folder
        (folder / "arena.bin").write_bytes(self._model.arena_with(inputs))
        emulator = _QEMU, "-M", self._board.machine, "-display", "none", "-nic", "none", "-icount", "shift=0"
        self._workshop.run(f"run the model on {self._core}", *emulator, "-semihosting", "-kernel", "firmware.elf")
        loop_ticks, ticks, stack, spilled, *by_layer = np.fromfile(folder / "figures.bin", "<u4").tolist()
        if spilled:
            raise Error(f"The model's C wrote outside its arena on {self._core}. Please report this with the model.")
        counts = [round(each * _LOOP_INSTRUCTIONS / loop_ticks) for each in (ticks, *by_layer[: self._layers])]
        return BoardRun(self._model.outputs_in((folder / "arena.bin").read_bytes()), counts[0], stack, counts[1:])
