"""Sources, the token cache and the order of samples."""

from torchtitan.data.registry import register_dataset

__all__ = ["register_dataset"]
