"""The formats of Hugging Face, Meta and PyTorch's torchtitan."""
