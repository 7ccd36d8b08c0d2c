"""The back ends that a file may name. No torch here, so that a configuration is checked in a moment."""

from torchtitan.errors import InputError, either, shown

ATTENTION_NAMES = ("auto", "native", "sdpa", "cudnn", "flex", "reference")
PLUGGED_IN: set[str] = set()  # by `register_attention`
WITH_MASKS = ("auto", "native", "sdpa", "flex", "reference")


def check_attention(name: str, masked: bool, context_parallel: bool, windowed: bool = False) -> None:
    setting, name = f"model.attention = {shown(name)}", name.lower()
    if name not in (known := (*ATTENTION_NAMES, *sorted(PLUGGED_IN))):
        raise InputError(f"{setting} is unknown. Use {either(known)}, or name a plugin that adds it in job.plugins.")
    if masked and name not in WITH_MASKS:
        raise InputError(f"{setting} cannot honour data.document_masking. Use {either(WITH_MASKS)}.")
    if windowed and name not in WITH_MASKS:
        raise InputError(f"{setting} cannot honour model.sliding_window. Use {either(WITH_MASKS)}.")
    if context_parallel and name not in ATTENTION_NAMES:
        raise InputError(
            f"{setting} cannot attend block by block, as parallelism.context_parallel_degree needs. "
            f"Use {either(ATTENTION_NAMES)}."
        )
