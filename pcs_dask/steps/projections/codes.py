"""The scalar quantiser that may follow a projection."""

from pcs_dask.arrays import Array, Floats
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels import codes
from pcs_dask.options.base import Settings
from pcs_dask.steps.base import Step


class CodesStep(Step):
    kind = "codes"

    @classmethod
    def from_centre(cls, centre: Floats, bits: int) -> FittedStep:
        """`centre` is the mean of the vectors to encode; it is all that the quantiser needs."""
        dims = len(centre)
        parameters = {"bits": bits, "step": codes.STEP_IN_DEVIATIONS[bits], "row_bytes": codes.row_bytes(dims, bits)}
        return FittedStep(cls.kind, dims, parameters, {"centre": centre})

    def transform(self, values: Floats) -> Array:
        parameters = self.fitted.parameters
        return codes.encode(values, self.fitted.arrays["centre"], parameters["bits"], parameters["step"])

    def decode(self, rows: Array) -> Floats:
        return codes.decode(rows, self.fitted.arrays["centre"], self.fitted.parameters["bits"])

    def get_settings(self) -> Settings:
        return {"bits": self.fitted.parameters["bits"]}


def get_byte_budget(settings: Settings) -> int | None:
    """Return --bytes, which excludes --dims."""
    if "bytes" in settings and settings.get("dims", "auto") != "auto":
        raise InputError("--bytes chooses the dimensions, so leave out --dims.")
    return settings.get("bytes")


def count_dims(budget_bytes: int, bits: int, strict: bool = True) -> int:
    """Return the number of values that fit in a row. With `strict`, none is an error."""
    header_bytes = codes.SCALE_BYTES if bits < 32 else 0
    if (dims := int(budget_bytes - header_bytes) * 8 // bits) < 1 and strict:
        raise InputError(f"--bytes {budget_bytes} cannot hold one value. The least is {header_bytes + -(-bits // 8)}.")
    return dims
