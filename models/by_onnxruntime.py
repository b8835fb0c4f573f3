"""Quantize, narrow or optimize another recipe's model with ONNX Runtime's tools, as publishers do."""

import sys

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer


class RandomImages(quantization.CalibrationDataReader):
    def __init__(self, name: str) -> None:
        self.name = name
        self.images = iter(np.random.default_rng(0).standard_normal((8, 1, 3, 224, 224), np.float32))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({self.name: image} for image in self.images), None)


def four_bits(source: str, output: str) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, output)


def static(source: str, output: str, form: str = "QDQ") -> None:
    """With the settings that are right on every processor."""
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    images = RandomImages(onnx.load(source).graph.input[0].name)
    quantization.quantize_static(source, output, images, quantization.QuantFormat[form], **options)


def integer_operators(source: str, output: str) -> None:
    """QLinearConv and its like. The quantizer fails on shared biases unless the model is prepared first."""
    quantization.quant_pre_process(source, output, skip_symbolic_shape=True)
    static(output, output, "QOperator")


TOOLS = {
    "float16": lambda source, output: onnx.save(float16.convert_float_to_float16(source, keep_io_types=True), output),
    "4-bit": four_bits,
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, extra_options={"EnableSubgraph": True}),
    "static": static,
    "qoperator": integer_operators,
    "optimize": lambda source, output: optimizer.optimize_model(source, opt_level=0).save_model_to_file(output),
}

if __name__ == "__main__":
    output, source, tool = sys.argv[1:]
    TOOLS[tool](source, output)
