"""A trained policy in forms that run without tandemrl: ONNX, a `torch.export` program, and the model for MLflow."""
