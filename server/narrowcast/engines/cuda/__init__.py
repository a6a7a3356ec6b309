"""NVIDIA GPUs, through onnxruntime's CUDA and TensorRT providers and CuPy."""
