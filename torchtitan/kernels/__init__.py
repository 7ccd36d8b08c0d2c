"""Attention, matmuls and the loss, each with a reference implementation."""
