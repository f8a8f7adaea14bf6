"""A program that calls NXP's Python module. It runs apart, as that module may end its process.

Its arguments are the module, its function, the chip, the source file and the result file.
"""

import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    name, function, chip, source, result = sys.argv[1:]
    sdk = import_module(name)
    context = sdk.CompilationContext()
    context.targetOpts = sdk.getNeutronTarget(chip)
    # As ExecuTorch sets them, in backends/nxp/backend/neutron_compiler_manager.py.
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = "HoistSliceAboveTranspose,MergeTranspose"
    Path(result).write_bytes(bytes(getattr(sdk, function)(list(Path(source).read_bytes()), context)))
