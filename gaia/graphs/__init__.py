"""What the PyTorch and ONNX frontends share: a trace for graphs of nodes, and the layers that both decompose."""
