"""The parameters of one request."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)
from typing_extensions import TypedDict

from decoding.formats.common import DICT, LIST, MAX_LIST, refuse_unknown
from decoding.formats.generation_config import generation_config_fields, server_default_fields
from decoding.formats.openai import openai_fields
from decoding.formats.trtllm import trtllm_fields
from decoding.philox import split_seed

FLOAT32_MAX = 3.4028234663852886e38
INT32_MAX = 2**31 - 1

_assign = object.__setattr__


def _listed(value: Any) -> Any:
    """Let tensors and arrays stand for the numbers that they hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) in (list, tuple) and len(value) > MAX_LIST:  # before each entry is checked
        raise ValueError(f"must have at most {MAX_LIST:,} entries")
    return value


def _one_or_many(value: Any) -> Any:
    value = _listed(value)
    return (value,) if isinstance(value, int) else () if value is None else value


def _pairs(value: Any) -> Any:
    return _listed(list(value.items()) if isinstance(value, Mapping) else value)


def _fields(defaults: Any) -> dict[str, Any]:
    return dict(vars(defaults) if isinstance(defaults, BaseModel) else defaults or ())


def _fits_float32(value: float) -> float:
    if not abs(value) <= FLOAT32_MAX:
        raise ValueError(f"must be a finite float32, not {value}")
    return value


def _finite_or_ban(value: float) -> float:
    if value != -math.inf and not abs(value) <= FLOAT32_MAX:
        raise ValueError(f"must be a finite float32, or -inf to ban the token, not {value}")
    return value


def _without_long_keys(value: Any, check: Callable[[Any], Any]) -> Any:
    """An error quotes the key of a bad entry, however long that is."""
    try:
        return check(value)
    except ValidationError as error:
        if len(str(error.errors(include_input=False)[0]["loc"])) > 100:
            raise ValueError("its keys must be token ids") from None
        raise


Finite = Annotated[float, AfterValidator(_fits_float32)]
Bias = Annotated[float, AfterValidator(_finite_or_ban)]
Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
PositiveFraction = Annotated[float, Field(gt=0, le=1, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
TokenIds = Annotated[tuple[Count, ...], LIST, BeforeValidator(_one_or_many)]
Word = Annotated[tuple[Count, ...], LIST, BeforeValidator(_listed), Field(min_length=1)]
Words = Annotated[tuple[Word, ...], LIST, BeforeValidator(_listed)]
SparseBias = Annotated[dict[Count, Bias], DICT, WrapValidator(_without_long_keys)]
SequenceBias = Annotated[tuple[tuple[Word, Bias], ...], LIST, BeforeValidator(_pairs)]
DenseBias = Annotated[tuple[Bias, ...], LIST, BeforeValidator(_listed)]
Scope = Literal["sequence", "output"]


class SamplingParams(BaseModel):
    """What one request asks of the sampler, in the order in which it applies.

    Instances are immutable. docs/parameters.md gives the rule of each field. Subclass this model
    to add the parameters of your own layer.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    logit_bias: SparseBias | None = None
    sequence_bias: SequenceBias = ()
    embedding_bias: DenseBias | None = Field(default=None, repr=False)

    repetition_penalty: Annotated[Finite, Field(gt=0)] = 1.0
    presence_penalty: Finite = 0.0
    frequency_penalty: Finite = 0.0
    penalty_window: Count | None = None
    penalize_prompt: bool = False
    repetition_scope: Scope = "sequence"
    reverse_penalties: bool = False

    dry_multiplier: Annotated[Finite, Field(ge=0)] = 0.0
    dry_base: Annotated[Finite, Field(ge=1)] = 1.75
    dry_allowed_length: Annotated[Count, Field(ge=1)] = 2
    dry_window: Count | None = None
    dry_breakers: Words = ()

    min_tokens: Count = 0
    min_tokens_ids: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
    bad_words: Words = ()
    bad_words_scope: Scope = "sequence"
    no_repeat_ngram_size: Count = 0
    allowed_ids: Annotated[TokenIds, Field(min_length=1)] | None = Field(default=None, repr=False)

    thinking_budget: Count | None = None
    thinking_start: TokenIds = ()
    thinking_end: TokenIds = ()
    thinking_message: TokenIds = ()
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: TokenIds = ()

    top_n_sigma: Annotated[Finite, Field(ge=0)] = 0.0
    temperature: Annotated[Finite, Field(ge=0)] = 1.0
    dynatemp_range: Annotated[Finite, Field(ge=0)] = 0.0
    dynatemp_exponent: Annotated[Finite, Field(ge=0)] = 1.0
    temperature_last: bool = False
    top_h: PositiveFraction | None = None
    min_p: Fraction = 0.0
    min_p_last: bool = False
    top_k: Annotated[int, Field(ge=-1)] = 0
    top_p: Fraction = 1.0
    top_p_mode: Literal["whole", "clipped"] = "whole"
    top_p_joint: bool = False
    top_p_decay: PositiveFraction = 1.0
    top_p_min: PositiveFraction = 1e-6
    top_p_reset_id: Count | None = None
    typical_p: PositiveFraction = 1.0
    epsilon_cutoff: Annotated[Fraction, Field(lt=1)] = 0.0
    eta_cutoff: Annotated[Fraction, Field(lt=1)] = 0.0
    xtc_probability: Fraction = 0.0
    xtc_threshold: Fraction = 0.1

    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    fallback_id: Count | None = None

    end_ids: TokenIds = ()
    stop_words: Words = ()
    max_tokens: Count | None = None

    logprobs: Count | None = None
    logprobs_mode: Literal["raw", "processed", "sampled"] = "raw"
    logprob_ids: TokenIds = ()
    return_rank: bool = False
    return_entropy: bool = False
    return_kept: bool = False

    beam_width: Annotated[Count, Field(ge=1)] = 1
    length_penalty: Finite = 1.0
    early_stopping: bool | Literal["never"] = False
    beam_diversity_rate: Finite = 0.0
    renormalize_logits: bool = False
    n_best: Annotated[Count, Field(ge=1)] = 1

    @model_validator(mode="before")
    @classmethod
    def _suggest_field(cls, data: Any) -> Any:
        if type(data) is dict or isinstance(data, Mapping):  # the first test is much quicker
            fields = cls.__pydantic_fields__
            if not data.keys() <= fields.keys():
                refuse_unknown(data, [*fields, *(x.alias for x in fields.values() if x.alias)])
        return data

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.thinking_budget is not None and not (self.thinking_start and self.thinking_end):
            raise ValueError("thinking_budget needs the tokens of thinking_start and thinking_end")
        if self.n_best > self.beam_width:
            raise ValueError(f"n_best={self.n_best} must be at most beam_width={self.beam_width}")
        if self.logprobs is None and (self.return_rank or self.logprob_ids):
            raise ValueError("return_rank and logprob_ids need logprobs, which may be 0")
        if self.penalize_prompt and self.repetition_scope == "output":
            raise ValueError('penalize_prompt cannot go with repetition_scope="output"')
        return self

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the later fields, which take their defaults."""
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in type(self).model_fields.items()
            if name not in state["__dict__"] and not field.is_required()
        }
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with the fields of `update`, which are checked as in the constructor."""
        if not update:
            return self.__deepcopy__() if deep else self.__copy__()
        if deep or type(self) is not SamplingParams:  # a subclass may have validators of its own
            whole = self.model_validate(dict(self) | dict(update), by_name=True)
            return super().model_copy(update={n: getattr(whole, n) for n in update}, deep=deep)

        # Engines copy for each request that they admit, so check only what changes, and fill in
        # pydantic's attributes directly, which is quicker than its own copy.
        copy = object.__new__(type(self))
        _assign(copy, "__dict__", self.__dict__ | _check_of(*update)(update))
        _assign(copy, "__pydantic_fields_set__", self.__pydantic_fields_set__.union(update))
        _assign(copy, "__pydantic_extra__", None)
        _assign(copy, "__pydantic_private__", None)
        return copy._check_together()  # type: ignore[operator, no-any-return]

    @classmethod
    def server_defaults(cls, source: Any, **overrides: Any) -> Self:
        """Read a model's generation config as the `defaults` of `from_openai`.

        The arguments are those of `from_generation_config`, but none of the defaults of `generate`
        are added: a config that is silent on sampling is neither greedy nor cut to 50 tokens.
        """
        return cls.model_validate(server_default_fields(source, overrides))

    @classmethod
    def from_openai(cls, body: Any, defaults: Self | None = None, tokenizer: Any = None) -> Self:
        """Read a request to OpenAI, vLLM, SGLang, llama.cpp or Ollama.

        `body` is a dict, JSON or a pydantic model. What it leaves out or sets to null comes from
        `defaults`: see `server_defaults`. `tokenizer` is for settings that come as text, such as
        `bad_words`. A sampler that cannot be applied is named in a warning. `stop` and `n` are
        left to the caller: see `StopStrings` and `split`.
        """
        return cls.model_validate(openai_fields(body, _fields(defaults), tokenizer))

    @classmethod
    def from_generation_config(cls, source: Any, prompt_length: int = 0, **overrides: Any) -> Self:
        """Read transformers' settings from a dict, `GenerationConfig`, file or model folder.

        `overrides` go by transformers' names, like the arguments of `generate`. `prompt_length`
        is subtracted from `max_length` and `min_length`, which count the prompt.
        """
        return cls.model_validate(generation_config_fields(source, prompt_length, overrides))

    @classmethod
    def from_trtllm(
        cls, batch_size: int | None = None, defaults: Self | None = None, **setup: Any
    ) -> list[Self]:
        """Return each request's parameters for TensorRT-LLM's setup fields.

        Each field is one value, or one per request. `defaults` gives what those fields do not
        cover, such as `end_ids` and `logprobs`.
        """
        rest = _fields(defaults)
        return [cls.model_validate(rest | fields) for fields in trtllm_fields(batch_size, setup)]

    def split(self, n: int) -> list[Self]:
        """Return `n` copies with repeatable, independent random streams; the first is `self`.

        Without a seed every request gets a fresh stream anyway, so all copies are `self`.
        Where copies are split again, as in a tree search, use `split(n + 1)[1:]`: the first copy
        has the stream of `self`, and would have its children too.
        """
        if n < 0:
            raise ValueError(f"n must be at least 0, not {n}")
        if self.seed is None:
            return [self] * n
        seeds = (split_seed(self.seed, index) for index in range(1, n))
        return [self, *(self.model_copy(update={"seed": seed}) for seed in seeds)][:n]


@lru_cache(maxsize=1024)
def _check_of(*names: str) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """The constructor's check of just these fields, with the same errors."""
    refuse_unknown(names, SamplingParams.model_fields)
    types = {name: SamplingParams.model_fields[name].rebuild_annotation() for name in names}
    fields: Any = TypedDict("SamplingParams", types)  # type: ignore[misc]
    return TypeAdapter(fields).validator.validate_python
