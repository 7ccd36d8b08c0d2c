"""The keys of `[quantize]`."""

from typing import Literal

from torchtitan.config.fields import Name, Section, key
from torchtitan.config.upstream import QuantizeGroupedMM

MX_KEYS = "quantize.linear.mx"
MX_RECIPES = ("mxfp8_cublas", "mxfp8_cublas_rceil", "mxfp8_emulated", "mxfp8")


class Float8(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = key(None, "The scaling recipe.")
    enable_fsdp_float8_all_gather: bool = key(False, "Gather weights in float8.")
    precompute_float8_dynamic_scale_for_fsdp: bool = key(False, "Reduce all scales at once.")
    filter_fqns: list[str] = key([], "Linears to leave out.")
    emulate: bool = key(False, "Without float8 hardware.")
    force_recompute_fp8_weight_in_bwd: bool = key(False, "Accepted from older files; has no effect.")
    scaling_type_input: Literal["dynamic", "delayed"] = key("dynamic", "How inputs are scaled. `delayed` is refused.")
    scaling_type_weight: Literal["dynamic", "delayed"] = key("dynamic", "How weights are scaled. `delayed` is refused.")
    scaling_type_grad_output: Literal["dynamic", "delayed"] = key(
        "dynamic", "How gradients are scaled. `delayed` is refused."
    )


class MxLinear(Section):
    recipe_name: Name = key(
        "mxfp8_cublas",
        "`mxfp8_cublas` or `mxfp8`, which round scales down; `mxfp8_cublas_rceil`, up; or `mxfp8_emulated`.",
    )
    filter_fqns: list[str] = key(["output"], "Linears to leave out. The head always is.")
    mxfp8_dim1_cast_kernel_choice: Literal["triton", "cuda", "torch"] = key("triton", "The kernel that casts columns.")
    emulate: bool = key(False, "Without MXFP8 hardware.")

    @property
    def is_emulated(self) -> bool:
        return self.emulate or self.recipe_name == "mxfp8_emulated"

    @property
    def rounds_up(self) -> bool:
        return self.recipe_name == "mxfp8_cublas_rceil"

    @property
    def multiple(self) -> int:
        """It must divide all three sizes of a matmul: a scale covers 32 values, and a Triton tile covers 128."""
        return 128 if self.mxfp8_dim1_cast_kernel_choice == "triton" and not self.is_emulated else 32

    def way_out(self, *sizes: int) -> str:
        """A further sentence of advice, for refused sizes that another kernel would take."""
        if any(size % 32 for size in sizes):
            return ""
        return f' Or set {MX_KEYS}.mxfp8_dim1_cast_kernel_choice = "torch", which needs only multiples of 32.'


class QuantizeLinear(Section):
    float8: Float8 = Float8()
    mx: MxLinear = MxLinear()


class Quantize(Section):
    linear: QuantizeLinear = QuantizeLinear()
    grouped_mm: QuantizeGroupedMM = QuantizeGroupedMM()
