"""Stands in for NXP's converter: it has the real one's command line and the outline of its file, and compiles nothing.

Its NeutronGraph takes and gives the model's tensors in reverse, and its weights are the file that it was given.
"""

import argparse
import os
import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

MICROCODE, KERNELS = b"stand-in microcode", b"stand-in kernels"


def converted(source, extra_outputs=1, copies=1):
    model = schema.ModelT.InitFromPackedBuf(source, 0)
    graph = model.subgraphs[0]

    def tensor(data=None):
        model.buffers.append(schema.BufferT(data and np.frombuffer(data, "uint8")))
        graph.tensors.append(schema.TensorT([len(data or b"-")], schema.TensorType.UINT8, len(model.buffers) - 1))
        return len(graph.tensors) - 1

    inputs = [*graph.inputs[::-1], *map(tensor, (MICROCODE, source, KERNELS))]
    outputs = [*graph.outputs[::-1], *(tensor() for _ in range(extra_outputs))]
    custom = schema.BuiltinOperator.CUSTOM
    model.operatorCodes = [schema.OperatorCodeT(custom, "NeutronGraph", 1, custom)]
    graph.operators = [schema.OperatorT(0, inputs, outputs)] * copies
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--target", choices=["imxrt700"], required=True)
    parser.add_argument("--min-num-ops-per-graph", choices=["1"], required=True)
    given, fault = parser.parse_args(), os.environ.get("STAND_IN_FAULT")
    if fault == "fails":
        sys.exit("No licence was found.")
    if fault != "writes nothing":
        data = converted(given.input.read_bytes(), copies=1 + (fault == "splits"))
        given.output.write_bytes(data[:40] if fault == "cuts short" else data)
