"""Reading, writing and analysing ONNX graphs, without running them."""
