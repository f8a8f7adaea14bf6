import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.scalar_type import ScalarType
from executorch.exir.schema import DelegateCall
from executorch.runtime import Runtime
from models import Net, small_cnn, sqnr, uniform
from payloads import parse
from torch import nn
from tosa_graphs import Net as IntegerNet

import edgequant as eq
from edgequant._backends import npu as placing
from edgequant._backends.ethos_u import program as ethos_u_pte
from edgequant._backends.ethos_u.payload import EthosUPayload
from edgequant._backends.ethos_u.vela import compile_with_vela
from edgequant._backends.executorch import cpu_kernels, staged
from edgequant._backends.executorch.runtime import open_executorch
from edgequant._backends.tflite.writer import operator_counts
from edgequant._backends.tosa import backend as tosa
from edgequant._build.build import manifest_of
from edgequant._lower.placement import Stage
from edgequant._targets import load_target

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def compiled(model, *shapes, target=U55, **options):
    torch.manual_seed(0)
    samples = [tuple(shape() if callable(shape) else uniform(*shape) for shape in shapes) for _ in range(8)]
    return eq.compile(model.eval(), samples, target, **{"effort": "fast"} | options)


class Program:
    """A build's .pte, which has the manifest's interface, and delegates whose arguments fit their records."""

    def __init__(self, build):
        assert "forward" in Runtime.get().load_program(build.files["pte"]).method_names
        program = deserialize_pte_binary(build.files["pte"]).program
        (plan,), manifest = program.execution_plan, manifest_of(build)
        tensors = [value.val for value in plan.values]
        for indices, ports in ((plan.inputs, manifest.inputs), (plan.outputs, manifest.outputs)):
            found = [(tuple(tensors[i].sizes), TYPES[tensors[i].scalar_type]) for i in indices]
            assert found == [(port.shape, port.dtype) for port in ports]
        self.kernels = [operator.name for operator in plan.operators]
        self.payloads = []
        for call in (each.instr_args for each in plan.chains[0].instructions):
            if isinstance(call, DelegateCall):
                delegate = plan.delegates[call.delegate_index]
                assert delegate.id == "EthosUBackend"
                payload = parse(program.backend_delegate_data[delegate.processed.index].data)
                arguments = [tensors[index] for index in call.args]
                sizes = [np.prod(t.sizes) * np.dtype(TYPES[t.scalar_type]).itemsize for t in arguments]
                assert sizes == [record.nbytes for record in (*payload.inputs, *payload.outputs)]
                assert all(list(t.dim_order) == sorted(t.dim_order) for t in arguments)
                self.payloads.append(payload)


TYPES = {
    ScalarType.CHAR: "int8",
    ScalarType.BYTE: "uint8",
    ScalarType.SHORT: "int16",
    ScalarType.INT: "int32",
    ScalarType.FLOAT: "float32",
    ScalarType.BOOL: "bool",
}


@pytest.fixture(scope="module")
def build():
    return compiled(small_cnn(), (1, 3, 12, 10))


def test_a_build_has_every_file_and_says_what_was_not_run(build):
    assert {"tflite", "vela", "tosa", "pte", "c_header"} <= set(build.files)
    program = Program(build)
    assert (len(program.payloads), program.kernels) == (1, [])
    assert {entry.place for entry in build.report.placement} == {"npu"}
    assert {"model.tflite", "model.tosa"} == {check.file for check in build.report.checks}
    assert any("model.pte was not run" in note for note in build.report.notes)


def test_cycles_are_given_by_module(build):
    costs = build.report.layer_costs
    assert {cost.module for cost in costs} <= {"", *dict(small_cnn().named_modules())}
    assert len(costs) >= 4
    assert sum(cost.cycles for cost in costs) == pytest.approx(build.report.npu.cycles, rel=0.01)


def test_the_headers_arena_is_derived_from_velas_figure(build):
    header = build.files["c_header"].decode()
    assert 0 < int(re.search(r"MODEL_ARENA_BYTES (\d+)", header)[1]) - build.report.npu.sram_kib * 1024 < 4096


@pytest.mark.parametrize(("target", "options"), [(U55, {}), (U85, {"memory_mode": "Dedicated_Sram_384KB"})])
def test_the_payload_is_velas_raw_output_in_the_models_order(target, options):
    def run(m, a, unused, b):
        first = m.first(a)
        return m.second(first + b), first

    model = Net(run, first=nn.Conv2d(4, 8, 1), second=nn.Conv2d(8, 3, 3))
    build = compiled(model, (1, 4, 6, 5), (1, 2), (1, 8, 6, 5), target=target, **options)
    settings = asdict(load_target(target).vela) | options
    raw = compile_with_vela(build.files["tflite"], ".tflite", **settings, raw=True)
    assert Program(build).payloads == [EthosUPayload.from_vela(raw.data)]


@pytest.mark.parametrize(("saved", "source"), [(1, "TOSA"), (0, "TFLite")])
def test_the_pte_gets_the_faster_stream(monkeypatch, build, saved, source):
    def with_cycles(*arguments, **options):
        return replace(compile_with_vela(*arguments, **options), cycles=build.report.npu.cycles - saved)

    monkeypatch.setattr(ethos_u_pte, "compile_with_vela", with_cycles)
    chosen = compiled(small_cnn(), (1, 3, 12, 10), effort="default")
    assert any(f"Compiled from {source}" in note for note in chosen.report.notes)


@pytest.mark.exhaustive
def test_a_float_layer_runs_between_delegates():
    build = compiled(small_cnn(), (1, 3, 12, 10), overrides={"4": None})
    program = Program(build)
    assert len(program.payloads) == 2
    assert {"aten::convolution", "quantized_decomposed::quantize_per_tensor"} <= set(program.kernels)
    assert any(check.file.startswith("model.pte") and check.worst_steps <= 1 for check in build.report.checks)
    assert ("CONV_2D", "4") in {(entry.operator, entry.module) for entry in build.report.npu.cpu_operators}
    assert any("model.tosa needs TOSA-1.0+INT+FP" in note for note in build.report.notes)


def test_a_wrong_cpu_kernel_is_caught(monkeypatch):
    monkeypatch.setitem(cpu_kernels._ON_REAL, "linear", lambda _, x, weight, bias: F.linear(x, weight))
    with pytest.raises(eq.Error, match=r"model\.pte.*from the simulation|model\.pte.*disagrees"):
        compiled(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), (1, 4), overrides={"1": None})


def test_what_the_npu_lacks_still_builds():
    def run(m, x, mask):
        y = torch.where(mask, m.up(m.first(x)), 0.5)
        return m.last(y), y > 0

    model = Net(run, first=nn.Conv2d(2, 4, 1), up=nn.ConvTranspose2d(4, 4, 3, 3), last=nn.Conv2d(4, 2, 1))
    build = compiled(model, (1, 2, 3, 2), lambda: torch.rand(1, 4, 9, 6) > 0.5)
    on_cpu = {entry.operator: entry for entry in build.report.placement if entry.place == "cpu"}
    assert (on_cpu["conv_transpose"].module, on_cpu["select"].reason) == ("up", "the NPU has no select")
    assert on_cpu["conv_transpose"].reason == "its stride is 3, and the limit is 2"
    assert len(Program(build).payloads) == 2
    assert any("model.tosa needs TOSA-1.0+INT+int16+int4, " in note for note in build.report.notes)
    from ai_edge_litert import schema_py_generated as schema

    graph = schema.ModelT.InitFromPackedBuf(build.files["vela"], 0).subgraphs[0]
    assert {graph.tensors[side[1]].type for side in (graph.inputs, graph.outputs)} == {schema.TensorType.BOOL}


def test_a_mean_over_an_images_channels_stays_on_the_npu():
    model = Net(lambda m, x: (y := m.conv(x)) - y.mean(1, keepdim=True), conv=nn.Conv2d(2, 4, 1))
    assert compiled(model, (1, 2, 3, 5)).report.npu.cpu_operators == ()


def test_a_function_that_tflite_leaves_on_the_cpu_is_a_table_in_the_pte():
    build = compiled(nn.Sequential(nn.Linear(4, 8), nn.Mish(), nn.Linear(8, 2)), (1, 4))
    assert {entry.module for entry in build.report.npu.cpu_operators} == {"1"}
    program = Program(build)
    assert (len(program.payloads), program.kernels) == (1, [])


@pytest.mark.parametrize(("io", "kernels"), [("uint8", 0), ("float", 2)])
def test_other_interfaces(io, kernels):
    program = Program(compiled(nn.Linear(4, 3), (1, 4), io=io))
    assert (len(program.payloads), len(program.kernels)) == (1, kernels)


@pytest.mark.parametrize(
    ("target", "effort", "run"), [(U55, "default", False), (U55, "best", True), ("tosa", "fast", True)]
)
def test_a_large_by_product_is_verified_only_at_the_best_effort(monkeypatch, target, effort, run):
    monkeypatch.setattr(tosa, "_LARGE_MACS", 11)
    report = compiled(nn.Linear(4, 3), (1, 4), target=target, effort=effort).report
    assert any(check.file == "model.tosa" for check in report.checks) == run
    assert any("model.tosa was not run" in note for note in report.notes) != run


def test_without_executorch_the_rest_is_built(monkeypatch):
    monkeypatch.setattr(placing, "find_spec", lambda _: None)
    build = compiled(nn.Linear(4, 3), (1, 4))
    assert {"vela", "tosa"} <= set(build.files) and "pte" not in build.files
    assert any(".[executorch]" in note for note in build.report.notes)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_cpu_kernels(dtype):
    n = IntegerNet(dtype)
    image, rows, uneven = n.x(1, 6, 5, 4), n.x(2, 3, 4), ((0, 1), (1, 1))
    n.conv(image, 6, (2, 3), (2, 1), uneven, groups=2, clamp=(0.0, 6.0))
    n.conv_transpose(image, 3, (3, 4), (2, 3), uneven)
    n.linear(rows, 5)
    for kind in ("avg_pool", "max_pool"):
        n.pool(kind, image, (2, 3), (2, 1), uneven)
    n.resize(image, (9, 7), "nearest")
    n.resize(image, (9, 7), "bilinear")
    n.reduce("mean", image, (1, 2))
    n.reduce("reduce_min", image, (3,))
    n.binary("mul", rows, n.x(1, 3, 1, constant=True))
    n.softmax(rows)
    n.function("gelu", rows, "tanh")
    n.function("leaky_relu", rows, 0.2)
    n.slice(rows, range(1, 2), range(0, 3, 2), range(4))
    n.gather(rows, n.integers(5, span=(0, 3)), 1)
    n.shared("pad", [rows], lambda x: F.pad(x, (1, 2), value=0.5), widths=((0, 0), (0, 0), (1, 2)), value=0.5)
    graph = n.graph()
    results = open_executorch(staged.write(graph, [Stage(False, graph)]))([n.stored[x] for x in n.inputs])
    for node, result in zip(graph.nodes, results, strict=True):
        assert result.dtype == dtype
        bound = 1e-4 if dtype == "float32" else 1
        np.testing.assert_allclose(result.astype("float64"), n.stored[node.output], 0, bound, err_msg=node.kind)


@pytest.mark.exhaustive
def test_mobilenet_v3_with_16_bit_blocks():
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    model, samples = torchvision.models.mobilenet_v3_small(num_classes=10), uniform(15, 3, 32, 32)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    model(samples)  # With its first statistics, the signal would die out.
    target = replace(load_target(U55), formats=("tflite", "vela", "tosa"))
    overrides = {torchvision.ops.Conv2dNormActivation: "a16w8"}
    build = eq.compile(model.eval(), samples, target, overrides=overrides, effort="fast")
    assert {check.file for check in build.report.checks if check.tensors > 100} == {"model.tflite", "model.tosa"}
    assert (build.report.npu.delegates, build.report.npu.cpu_operators) == (1, ())
    assert build.report.operators["QUANTIZE"] > 10
    assert sqnr(model, build, [(x[None],) for x in samples])[0] > 10


@pytest.mark.exhaustive
def test_executorchs_own_flow_writes_the_same_blocks_and_records():
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, example = nn.Conv2d(3, 4, 3).eval(), (uniform(1, 3, 6, 5),)
    spec = EthosUCompileSpec(U55)
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, example).module(check_guards=False), quantizer)
    observed(*example)
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(observed), example),
        partitioner=[EthosUPartitioner(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    program = deserialize_pte_binary(edge.to_executorch().buffer).program
    assert [delegate.id for delegate in program.execution_plan[0].delegates] == ["EthosUBackend"]
    theirs = parse(program.backend_delegate_data[0].data)
    (ours,) = Program(compiled(model, (1, 3, 6, 5), layout="model")).payloads
    assert ours.commands[:16] == theirs.commands[:16]  # The format, and the NPU's configuration.
    for mine, other in zip((*ours.inputs, *ours.outputs), (*theirs.inputs, *theirs.outputs), strict=True):
        assert mine._replace(offset=0) == other._replace(offset=0)
        assert mine.offset + mine.nbytes <= ours.scratch_bytes


def test_a_failure_inside_vela_names_the_module_and_the_line(monkeypatch):
    def fussy(source, *arguments, **options):
        if "TANH" in operator_counts(source):
            raise eq.Error("Vela failed with exit status 1.")

    monkeypatch.setattr("edgequant._backends.ethos_u.backend.compile_with_vela", fussy)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    with pytest.raises(eq.Error, match=r"(?s)Vela cannot compile tanh in 3 \(.*\.py:\d+\).*exit status 1"):
        eq.compile(model, torch.randn(4, 4), U55, effort="fast")
