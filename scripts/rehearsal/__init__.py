"""Runs the shipped jobs on PyTorch's CUDA build with no GPU. `scripts/cuda_rehearsal.sh` starts it."""
