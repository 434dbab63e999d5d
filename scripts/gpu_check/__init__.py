"""What `scripts/gpu-check run` does, on the machine that has the GPU."""
