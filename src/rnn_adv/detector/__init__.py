"""The trained detector: detection, explanations, the model file and ONNX export."""
