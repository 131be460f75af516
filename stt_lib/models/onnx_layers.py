"""Pre-norm transformer layers in ONNX Runtime, on the CPU, in float32 or int8.

The graph is written directly from fused operators, so ONNX Runtime's optimizer is off. It holds no weights and is
cached, so only the first use of an architecture imports `onnx`.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha1
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stt_lib.models.int8 import MIN_MAGNITUDE, build_rotation, load_quantized_weights
from stt_lib.models.tensor_cache import load_or_compute_tensors
from stt_lib.support.batching import is_worth_parallelizing, parallel_map

_GRAPH_VERSION = 1  # increment when `_GraphBuilder` changes
_CHUNK_TOKENS = 256  # fewer tokens are bound by reading the weights, and more overflow the CPU's cache
_RUNS_BEFORE_PACKING = 16  # packing the weights takes as long as it saves in about this many runs
_ACTIVATIONS = {"gelu": "Gelu", "gelu_pytorch_tanh": "com.microsoft.FastGelu", "quick_gelu": "com.microsoft.QuickGelu"}


@dataclass(frozen=True)
class LayerConfig:
    layer_count: int
    head_count: int
    epsilon: float
    activation: str
    causal: bool = False
    dynamic_range: bool = False
    """In int8, whether the activations' range is measured on each sequence, as for SigLIP, or is fixed at [-1, 1]."""


class OnnxLayers:
    """`weights` are named as in transformers, from "layers.0". `cache_key` names them for the cache of int8 weights."""

    def __init__(self, weights: Mapping[str, Tensor], config: LayerConfig, int8: bool, cache_key: object) -> None:
        matrices = {name: weight for name, weight in weights.items() if int8 and weight.ndim == 2}
        self._weights = {name: weight.float().contiguous() for name, weight in weights.items() if name not in matrices}
        if int8:
            self._weights |= load_quantized_weights(matrices, cache_key)
        shapes = sorted((name, tuple(weight.shape)) for name, weight in self._weights.items())
        builder = _GraphBuilder(self._weights, config, int8)
        self._graphs = load_or_compute_tensors((_GRAPH_VERSION, config, shapes), builder.build_graphs)
        self._one_at_a_time = int8 and config.dynamic_range  # or a result would depend on the rest of its batch
        self._sessions: dict[tuple[int, bool], Callable[[np.ndarray], np.ndarray]] = {}
        self._run_count = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [B, length, width] to the last layer's output of the same shape."""
        if not len(tokens):
            return tokens
        thread_count = torch.get_num_threads()
        chunk_count = math.ceil(tokens.shape[:2].numel() / _CHUNK_TOKENS)
        if chunk_count > 1:
            chunk_count = thread_count * math.ceil(chunk_count / thread_count)
        chunk_count = len(tokens) if self._one_at_a_time else min(len(tokens), chunk_count)
        chunks = [chunk.numpy() for chunk in tokens.detach().contiguous().tensor_split(chunk_count)]
        self._run_count += chunk_count
        key = 1 if is_worth_parallelizing(chunk_count) else thread_count, self._run_count > _RUNS_BEFORE_PACKING
        if key not in self._sessions:
            self._sessions[key] = self._create_session(*key)
        outputs = parallel_map(self._sessions[key], chunks)
        return torch.cat([torch.from_numpy(output) for output in outputs]).view(tokens.shape)

    def _create_session(self, thread_count: int, packed: bool) -> Callable[[np.ndarray], np.ndarray]:
        """A `packed` session copies and reorders the weights once. Otherwise each run reads them in place."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's threads run next
        arrays = {name: weight.numpy() for name, weight in self._weights.items()}
        if packed:
            values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
            options.add_external_initializers(list(arrays), values)
        graph = self._graphs["packed" if packed else "unpacked"].numpy().tobytes()
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return lambda tokens: session.run(None, {"input": tokens} | ({} if packed else arrays))[0]


class _GraphBuilder:
    """Each `_add_` method appends nodes, and takes and returns the names of values."""

    def __init__(self, weights: Mapping[str, Tensor], config: LayerConfig, int8: bool) -> None:
        self._weights, self._config, self._int8 = weights, config, int8
        self._nodes: list[Any] = []
        self._constants: dict[str, Any] = {}

    def build_graphs(self) -> dict[str, Tensor]:
        """Serialize the graph twice: with the weights as external constants ("packed"), and as inputs ("unpacked")."""
        from onnx import TensorProto, helper

        self._shape = self._add_node("Shape", "input")
        hidden = self._add_node("Flatten", "input", axis=2)
        for index in range(self._config.layer_count):
            hidden = self._add_layer(hidden, f"layers.{index}")
        inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, [None] * 3)]
        outputs = [helper.make_tensor_value_info(hidden, TensorProto.FLOAT, [None] * 2)]
        weight_inputs, placeholders = [], []
        for name, weight in self._weights.items():
            data_type = helper.np_dtype_to_tensor_dtype(weight.numpy().dtype)
            weight_inputs.append(helper.make_tensor_value_info(name, data_type, list(weight.shape)))
            placeholders.append(
                TensorProto(name=name, dims=weight.shape, data_type=data_type, data_location="EXTERNAL")
            )
            placeholders[-1].external_data.add(key="location", value=name)

        def serialize_graph(inputs: list[Any], initializers: list[Any]) -> Tensor:
            graph = helper.make_graph(self._nodes, "layers", inputs, outputs, initializers)
            opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
            model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
            return torch.frombuffer(bytearray(model.SerializeToString()), dtype=torch.uint8)

        return {
            "packed": serialize_graph(inputs, [*self._constants.values(), *placeholders]),
            "unpacked": serialize_graph(inputs + weight_inputs, [*self._constants.values()]),
        }

    def _add_layer(self, hidden: str, layer: str) -> str:
        add, config = self._add_node, self._config
        attend = partial(add, "com.microsoft.MultiHeadAttention", num_heads=config.head_count)
        normalized = self._add_norm(hidden, f"{layer}.layer_norm1")
        qkv = self._add_linears(normalized, *(f"{layer}.self_attn.{part}_proj" for part in "qkv"))
        attended = attend(*(add("Reshape", part, self._shape) for part in qkv), unidirectional=int(config.causal))
        hidden = add("Add", hidden, *self._add_linears(add("Flatten", attended, axis=2), f"{layer}.self_attn.out_proj"))
        normalized = self._add_norm(hidden, f"{layer}.layer_norm2")
        activated = add(_ACTIVATIONS[config.activation], *self._add_linears(normalized, f"{layer}.mlp.fc1"))
        return add("Add", hidden, *self._add_linears(activated, f"{layer}.mlp.fc2"))

    def _add_norm(self, rows: str, name: str) -> str:
        return self._add_node(
            "LayerNormalization", rows, f"{name}.weight", f"{name}.bias", epsilon=self._config.epsilon
        )

    def _add_linears(self, rows: str, *names: str) -> list[str]:
        """Apply several linear layers to one input, which in int8 is quantized once, as in `Int8Linear`."""
        add = self._add_node
        if not self._int8:
            return [add("Gemm", rows, f"{name}.weight", f"{name}.bias", transB=1) for name in names]
        width = len(self._weights[f"{names[0]}.weight"])
        rotation = build_rotation(width).numpy()
        rows = add("Reshape", add("MatMul", add("Reshape", rows, [-1, len(rotation)]), rotation), [-1, width])
        magnitudes = add("Max", add("ReduceMax", add("Abs", rows), [1]), np.float32(MIN_MAGNITUDE))
        rows = add("Div", rows, magnitudes)
        step: Any = np.float32(1 / 127)
        zero_point: Any = np.uint8(128)
        if self._config.dynamic_range:
            levels, step, zero_point = add("DynamicQuantizeLinear", rows, output_count=3).split()
        else:
            levels = add("QuantizeLinear", rows, step, zero_point)
        outputs = []
        for name in names:
            operands = levels, f"{name}.weight", step, f"{name}.weight.scale", zero_point
            product = add("com.microsoft.MatMulIntegerToFloat", *operands)
            outputs.append(add("Add", add("Mul", product, magnitudes), f"{name}.bias"))
        return outputs

    def _add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> str:
        """Each input is a name or a constant. Return the names of the outputs, separated by spaces."""
        from onnx import helper, numpy_helper

        input_names = [value if isinstance(value, str) else _name_constant(value) for value in inputs]
        for name, value in zip(input_names, inputs, strict=True):
            if not isinstance(value, str):
                self._constants[name] = numpy_helper.from_array(np.asarray(value), name)
        domain, _, operator = operator.rpartition(".")
        output_names = [f"{operator}{len(self._nodes)}.{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(operator, input_names, output_names, domain=domain, **attributes))
        return " ".join(output_names)


def _name_constant(value: Any) -> str:
    """Equal constants share a name, and so are stored once."""
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{sha1(array.tobytes()).hexdigest()[:8]}"
