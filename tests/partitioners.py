"""Handing a Q/DQ graph to ExecuTorch's own partitioners, as its users do, and running what they make."""

from dataclasses import dataclass

import torch


@dataclass
class Partitioned:
    """`left` names the ATen operators outside the delegates."""

    edge: object
    delegates: int
    left: list[str]


def partitioned(graph, inputs, partitioner):
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    program, unchecked = torch.export.export(graph, inputs), EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=unchecked)
    names = [getattr(node.target, "__name__", "") for node in edge.exported_program().graph.nodes]
    return Partitioned(edge, names.count("executorch_call_delegate"), [n for n in names if n.startswith("aten.")])


def on_xnnpack(graph, inputs):
    """The partitioned program, and its results in ExecuTorch's runtime."""
    import executorch.kernels.quantized  # noqa: F401
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime

    result = partitioned(graph, inputs, XnnpackPartitioner())
    program = Runtime.get().load_program(result.edge.to_executorch().buffer)
    return result, [y.clone() for y in program.load_method("forward").execute(list(inputs))]


def on_tosa(graph, inputs, spec):
    """The partitioned program, and its results with each delegate in Arm's reference model."""
    import tosa_reference_model as reference
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    class Dispatch(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "__name__", "") != "executorch_call_delegate":
                return super().call_function(target, args, kwargs)
            lowered, *operands = args
            outputs, status = reference.run(lowered.processed_bytes, [x.contiguous().numpy() for x in operands])
            assert status == reference.GraphStatus.TOSA_VALID
            like = [node.meta["val"] for node in lowered.original_module.graph.output_node().args[0]]
            return [torch.from_numpy(y).reshape(x.shape).to(x.dtype) for x, y in zip(like, outputs, strict=True)]

    result = partitioned(graph, inputs, TOSAPartitioner(TosaCompileSpec(spec)))
    with torch.no_grad():
        outputs = Dispatch(result.edge.exported_program().module(check_guards=False)).run(*inputs)
    return result, torch.utils._pytree.tree_leaves(outputs)
