"""`torch.compile`, `torch.export`, `opcheck` and ONNX."""

import io
from dataclasses import replace

import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import adaconv
from tests import calls
from tests.integration.subjects import FUNCTIONS, LAYERS, step

# No size is shared with another axis, which tracing would take for a rule.
TRACED, OTHER = {"batch": 15, "size": (11, 13)}, {"batch": 7, "size": (20, 16)}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch.compiler.reset()


def dynamic_shapes(subject):
    """Every axis that follows the batch, height or width."""
    traced, other = subject.tensors(**TRACED), subject.tensors(**OTHER)
    axes = {
        name: {
            axis: Dim.DYNAMIC for axis, n in enumerate(each.shape) if n != other[name].shape[axis]
        }
        for name, each in traced.items()
    }
    return {"tensors": axes}


def skip_if_pooling_is_static(subject):
    if subject.name == "Involution2d" and torch.__version__ < "2.14":
        pytest.skip("this torch may trace avg_pool2d for odd or for even sizes only")


def test_one_full_graph_serves_every_size(subject):
    skip_if_pooling_is_static(subject)
    model = subject.model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in ((TRACED, "default"), (OTHER, "fail_on_recompile")):
        tensors = subject.tensors(**sizes)
        with torch.compiler.set_stance(stance):
            assert_close(step(model, tensors, compiled), step(model, tensors), **CLOSE)


def test_inductor_keeps_the_layouts_that_it_was_promised(device):
    subjects = {each.name: replace(each, device=device) for each in FUNCTIONS}
    models = torch.nn.ModuleDict({name: each.model() for name, each in subjects.items()})
    tensors = {
        (name, key): calls.lay_out(tensor, "channels_last")
        for name, subject in subjects.items()
        for key, tensor in subject.tensors().items()
    }

    def forward(given):
        outputs = [
            model({key: value for (owner, key), value in given.items() if owner == name})
            for name, model in models.items()
        ]
        return torch.cat([output.sin().flatten() for output in outputs])

    compiled = torch.compile(forward, fullgraph=True)
    assert_close(step(models, tensors, compiled), step(models, tensors, forward), **CLOSE)


def test_compiled_code_follows_the_backend_block():
    call = calls.box()
    call.tensors["input"].requires_grad_()
    compiled = torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")
    expected = compiled()
    with adaconv.backend("reference"):
        assert torch.equal(compiled(), call())
        assert_close(
            call.results(
                function=torch.compile(adaconv.functional.box_conv2d, backend="aot_eager")
            ),
            call.results(),
        )
    assert torch.equal(compiled(), expected)


def test_export_saves_and_loads_with_dynamic_sizes(subject):
    skip_if_pooling_is_static(subject)
    model, file = subject.model(), io.BytesIO()
    example = (subject.tensors(**TRACED),)
    program = torch.export.export(model, example, dynamic_shapes=dynamic_shapes(subject))
    torch.export.save(program, file)
    tensors = subject.tensors(**OTHER)
    assert_close(step(torch.export.load(file).module(), tensors), step(model, tensors))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "adaconv":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("build", calls.BUILDERS)
def test_opcheck(device, build, layout):
    call = build().to(device)
    with _Recorder() as recorder:
        call.having(**{k: calls.lay_out(v, layout) for k, v in call.present.items()}).results()
    forward, (backward, arguments) = recorder.calls
    torch.library.opcheck(*forward)
    arguments = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
    torch.library.opcheck(backward, arguments, test_utils=("test_schema", "test_faketensor"))


# Exporting is slow, and the layers call every function.
@pytest.mark.parametrize("subject", LAYERS, ids=lambda subject: subject.name)
def test_onnx_runtime_agrees_at_other_sizes(subject):
    model, example = subject.model(), {"tensors": subject.tensors(**TRACED)}
    shapes = dynamic_shapes(subject)
    program = torch.onnx.export(model, kwargs=example, dynamic_shapes=shapes, verbose=False)
    graph = program.model_proto.graph
    assert {node.domain for node in graph.node} == {""}
    convolves = "deformconv" in subject.name.lower().replace("_", "")
    assert any(node.op_type == "DeformConv" for node in graph.node) == convolves

    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for sizes in (OTHER, {"batch": 1, "size": (3, 4)}):
        tensors = subject.tensors(**sizes)
        feed = {each.name: tensors[each.name.removeprefix("tensors_")] for each in graph.input}
        [output] = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
        assert_close(torch.from_numpy(output), model(tensors), **CLOSE)
