"""ONNX's standard interface to a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from gaia.dialects.errors import GaiaError
from gaia.onnx.model import Model
from gaia.runtime.discovery import find_devices


def _to_device_name(device: str) -> str | None:
    """Convert an ONNX device name, such as `CPU` or `CUDA:1`, to Gaia's. Gaia's own names pass through."""
    if device == "CPU":
        return "interpreter" if isinstance(find_devices("opencl"), str) else "opencl"
    return device.lower() if device.startswith("CUDA") else device


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` are a sequence, a mapping by name, or one array."""
        if isinstance(inputs, Mapping):
            return self._outputs(*self.model.run((), inputs))
        return self._outputs(*self.model.run(inputs if isinstance(inputs, list | tuple) else [inputs], {}))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **_: Any) -> bool:
        try:
            Model(model, _to_device_name(device))
        except GaiaError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """The `options` are those of `gaia.compile`. ONNX's test runner adds its tolerances to them."""
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(Model(model, _to_device_name(device), **options))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> Any:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.startswith("CUDA") and not isinstance(find_devices("cuda"), str))
