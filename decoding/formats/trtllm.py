"""TensorRT-LLM's setup fields."""

from pydantic import BaseModel, ConfigDict, Field

from decoding.formats.common import Fields, refuse_unknown, without_nulls

_MAX_BATCH_SIZE = 2**20  # the most slots of a decoder


class _TrtllmRequest(BaseModel):
    """One request's share of TensorRT-LLM's setup fields, with its defaults."""

    model_config = ConfigDict(title="TensorRT-LLM setup fields")

    runtime_top_k: int = Field(0, ge=0)
    runtime_top_p: float = Field(0.0, ge=0, le=1)
    random_seed: int | None = None
    top_p_decay: float = 1.0
    top_p_min: float = 1e-6
    top_p_reset_ids: int = Field(-1, ge=-1)
    normalize_log_probs: bool = False
    temperature: float = Field(1.0, ge=0)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_length: int = Field(1, ge=0)

    def fields(self) -> Fields:
        # Its top-k layer alone normalises log-probs, and its top-p layer alone decays.
        top_p_layer = self.runtime_top_k == 0 and self.runtime_top_p > 0
        normalised = self.normalize_log_probs and not top_p_layer
        fields = {
            "top_k": self.runtime_top_k,
            "top_p": self.runtime_top_p,
            "top_p_mode": "clipped",
            "seed": self.random_seed,
            "temperature": self.temperature,
            "repetition_penalty": self.repetition_penalty,
            # It subtracts these after dividing by the temperature; we do so before.
            "presence_penalty": self.presence_penalty * self.temperature,
            "frequency_penalty": self.frequency_penalty * self.temperature,
            "penalize_prompt": True,
            "min_tokens": self.min_length,
            "logprobs_mode": "sampled" if normalised else "processed",
        }
        if top_p_layer:
            reset = None if self.top_p_reset_ids == -1 else self.top_p_reset_ids
            fields |= {"top_p_decay": self.top_p_decay, "top_p_min": self.top_p_min}
            fields |= {"top_p_reset_id": reset}
        return fields


def trtllm_fields(batch_size: int | None, setup: Fields) -> list[Fields]:
    """The fields of each request of a batch, from values of length 1 or `batch_size`."""
    refuse_unknown(setup, _TrtllmRequest.model_fields)
    columns = {}
    for name, value in without_nulls(setup).items():
        value = value.tolist() if hasattr(value, "tolist") else value
        if column := list(value) if isinstance(value, list | tuple) else [value]:
            columns[name] = column
    size = max(map(len, columns.values()), default=1) if batch_size is None else batch_size
    if not 0 <= size <= _MAX_BATCH_SIZE:
        raise ValueError(f"batch_size must be at least 0 and at most {_MAX_BATCH_SIZE}, not {size}")
    for name, column in columns.items():
        if len(column) not in (1, size):
            raise ValueError(
                f"{name} has {len(column)} values; it needs 1, or {size} for the batch"
            )
    rows = ({name: c[row % len(c)] for name, c in columns.items()} for row in range(size))
    return [_TrtllmRequest.model_validate(without_nulls(row)).fields() for row in rows]
