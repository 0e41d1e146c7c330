"""What a client may ask for, whatever the protocol."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Mode = Literal["create", "replace", "append"]
Count = Annotated[int, Field(gt=0)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Options(Model):
    route: Literal["auto", "always", "never"] = "auto"
    precision: Literal["full", "float32", "bfloat16"] = "full"
    timeout_s: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    timezone: str = "UTC"
    block_size: Count | dict[str, Count] | None = None  # for every mode, or for some by name
    block_devices: Count | dict[str, Count] | None = None


class QueryRequest(Model):
    sql: str
    params: list[Any] | dict[str, Any] | None = None
    options: Options = Options()


class AttachRequest(Model):
    name: str
    location: str = Field(max_length=4096)
    group: str | None = None
    raw_times: bool = False
    fill_as: Literal["data", "null"] | None = None
    ignore_valid_range: bool = False
    options: Options = Options()


class TableOperand(Model):
    table: str
    dims: list[str] | None = None
    value: str | None = None


class ArrayOperand(Model):
    array: Any  # nested lists from JSON; an ndarray or a Dense from Flight
    dtype: str | None = None


class EinsumRequest(Model):
    equation: str
    operands: list[str | TableOperand | ArrayOperand] = Field(min_length=1)
    into: str | None = None
    align: Literal["exact", "inner", "outer"] = "exact"
    alpha: int | float = 1
    beta: int | float = 0
    optimize: Literal["auto", "greedy", "optimal"] | list[list[int]] = "auto"
    dtype: str | None = None
    options: Options = Options()
