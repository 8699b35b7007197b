"""Exported models: folders and ONNX."""
