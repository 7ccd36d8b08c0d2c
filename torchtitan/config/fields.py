"""The value types and the base class that the schema's sections are made of."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError


def _bool_or_auto(value: Any) -> Any:
    """Gives one message for a wrong value, where Pydantic would give one for each member of the union."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    raise PydanticCustomError("bool_or_auto", 'should be true, false or "auto"')


BoolOrAuto = Annotated[bool | Literal["auto"], BeforeValidator(_bool_or_auto)]
Count = Annotated[int, Field(ge=1, le=2**40)]
Natural = Annotated[int, Field(ge=0, le=2**40)]
Tokens = Annotated[int, Field(ge=0, le=2**53)]
CountOrAuto = Annotated[int, Field(ge=-1, le=2**40)]
Size = Annotated[int, Field(ge=1, le=2**24)]
Seconds = Annotated[int, Field(ge=1, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


def key(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
