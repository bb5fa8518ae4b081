"""Deformable convolution in ONNX Runtime and OpenVINO.

Each gets one `DeformConv` node with constant weights, and reads the tensors in place.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adaconv.bench.case import Formula, Setting

if TYPE_CHECKING:
    from adaconv.bench.operators.deform_conv import DeformConv

_INPUTS = ("input", "offset", "mask")
_Session = Callable[[Sequence[Any]], Any]


def onnxruntime(case: "DeformConv", setting: Setting) -> Formula:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setting.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def load(model: bytes) -> _Session:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda arrays: session.run(None, dict(zip(_INPUTS, arrays, strict=True)))[0]

    return _engine(case, setting, load)


def openvino(case: "DeformConv", setting: Setting) -> Formula:
    import openvino

    if setting.precision == "float64":
        raise NotImplementedError("it has no float64")
    options = {
        "INFERENCE_NUM_THREADS": setting.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
        # Pinning would reach the calling thread, which PyTorch shares.
        "ENABLE_CPU_PINNING": False,
    }

    def load(model: bytes) -> _Session:
        core = openvino.Core()
        request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
        return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return _engine(case, setting, load)


def _engine(case: "DeformConv", setting: Setting, load: Callable[[bytes], _Session]) -> Formula:
    session = None
    to_memory, from_memory = _axis_orders(setting)

    def forward(
        input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        nonlocal session
        arrays = [
            maps.to(weight.dtype).permute(to_memory).contiguous().numpy()
            for maps in (input, offset, mask)
        ]
        if session is None:
            session = load(_model(case, setting, arrays, weight, bias))
        return torch.from_numpy(session(arrays)).permute(from_memory)

    return forward


def _axis_orders(setting: Setting) -> tuple[list[int], list[int]]:
    nchw = setting.layout == "nchw"
    return ([0, 1, 2, 3], [0, 1, 2, 3]) if nchw else ([0, 2, 3, 1], [0, 3, 1, 2])


def _model(
    case: "DeformConv", setting: Setting, arrays: Sequence[Any], weight: Tensor, bias: Tensor
) -> bytes:
    from onnx import helper, numpy_helper

    # With the transposes in the graph, an engine can cancel them against its own.
    to_memory, from_memory = _axis_orders(setting)
    nodes = [helper.make_node("Transpose", [n], [f"{n}_nchw"], perm=from_memory) for n in _INPUTS]
    nodes += [
        helper.make_node(
            "DeformConv",
            ["input_nchw", "weight", "offset_nchw", "bias", "mask_nchw"],
            ["output_nchw"],
            strides=[case.stride] * 2,
            pads=[case.padding] * 4,
            dilations=[case.dilation] * 2,
            group=case.groups,
            offset_group=case.offset_groups,
        ),
        helper.make_node("Transpose", ["output_nchw"], ["output"], perm=to_memory),
    ]
    dtype = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
    graph = helper.make_graph(
        nodes,
        "deform_conv",
        [
            helper.make_tensor_value_info(name, dtype, array.shape)
            for name, array in zip(_INPUTS, arrays, strict=True)
        ],
        [helper.make_tensor_value_info("output", dtype, None)],
        [
            numpy_helper.from_array(weight.numpy(force=True), "weight"),
            numpy_helper.from_array(bias.numpy(force=True), "bias"),
        ],
    )
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
