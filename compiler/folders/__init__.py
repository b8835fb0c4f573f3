"""A model's folder, on disk or on the hub: which ONNX file is meant, and the settings that lie beside it."""
