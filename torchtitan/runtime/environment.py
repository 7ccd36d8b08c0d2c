"""Settings that libraries read once, when they load. The user's own values always take precedence."""

import os


def set_defaults() -> None:
    """As early as possible: a rule that asks for the GPU's name already starts CUDA."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the older name would hide it
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
