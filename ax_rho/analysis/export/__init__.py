"""The final policy in forms that are served without this package: ONNX and SQL."""
