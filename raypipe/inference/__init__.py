"""Inference: tiled prediction, test-time augmentation, instance separation, sample selection and ONNX export."""
