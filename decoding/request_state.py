"""A request on its way from one slot to another: a stored format."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from decoding.params import FLOAT32_MAX, SamplingParams
from decoding.result import Fault, FinishReason

VERSION = 1

Params = TypeVar("Params", bound=SamplingParams)


def _fits_a_sum(value: float) -> float:
    if value > FLOAT32_MAX or -math.inf < value < -FLOAT32_MAX:
        raise ValueError(f"must be a sum of log-probs in float32, not {value}")
    return value


_Sum = Annotated[float, AfterValidator(_fits_a_sum)]
_Integer = Annotated[int, Field(strict=True)]


class RequestState(BaseModel, Generic[Params]):
    """All that a request is, as `export` returns it and `restore` takes it.

    It survives JSON, and later releases open it. To read the JSON of a request with your own
    subclass of `SamplingParams`, name that: `RequestState[MyParams].model_validate_json(text)`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    version: _Integer
    """Of this format."""
    vocab_size: _Integer
    params: SerializeAsAny[Params]
    seed: _Integer = Field(ge=-(2**63), le=2**64 - 1)
    """The one in use, whatever `params` says."""
    prompt: tuple[_Integer, ...] = Field(repr=False, fail_fast=True)
    """-1 is a placeholder."""
    output: tuple[_Integer, ...] = Field(repr=False, fail_fast=True)
    cum_log_prob: _Sum
    earlier_sums: tuple[_Sum, ...] = Field(repr=False, fail_fast=True)
    """For `rewind`: what `cum_log_prob` was before each of the output's last so many tokens."""
    finish_reason: FinishReason
    error: str | None
    """With `ERROR`, a name for the cause, such as "nan_logits"."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle cannot find `RequestState[MyParams]` by its name, and names `MyParams` anyway."""
        cls = self.__pydantic_generic_metadata__["origin"] or type(self)
        return cls.model_validate, (dict(self),)

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, data: Any) -> Any:
        """The version comes first, as another version's fields need not be these."""
        if not isinstance(data, Mapping):
            return data
        if (version := data.get("version", VERSION)) != VERSION:
            raise ValueError(
                f"this state has the format version {version!r:.20}, and this release reads "
                f"version {VERSION}; a later version needs a later release"
            )
        if unknown := [name for name in data if name not in cls.model_fields]:
            raise ValueError(f"a state has no fields {unknown!r:.200}")
        return data

    @field_validator("params", mode="before")
    @classmethod
    def _ask_for_the_class(cls, params: Any) -> Any:
        names = params if cls is RequestState and isinstance(params, Mapping) else ()
        if unknown := [name for name in names if name not in SamplingParams.model_fields]:
            raise ValueError(
                f"SamplingParams has no {unknown!r:.200}; if those are fields of your own "
                "subclass, read this state with RequestState[YourParams]; if they are a later "
                "release's, read it with that"
            )
        return params

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, ids, least in (("prompt", self.prompt, -1), ("output", self.output, 0)):
            for token in (min(ids), max(ids)) if ids else ():
                if not least <= token < self.vocab_size:
                    raise ValueError(
                        f"{name} holds the token id {token}, but vocab_size is {self.vocab_size}"
                    )
        if len(self.earlier_sums) > len(self.output):
            raise ValueError(
                f"earlier_sums has {len(self.earlier_sums)} sums for {len(self.output)} tokens"
            )
        failed = self.finish_reason is FinishReason.ERROR
        if self.error not in (allowed := [x.name.lower() for x in Fault] if failed else [None]):
            raise ValueError(
                f"with finish_reason {self.finish_reason.name}, error must be one of {allowed}, "
                f"not {self.error!r:.40}"
            )
        return self
