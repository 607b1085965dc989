"""The sizes that a decoder is built for."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Capacity(BaseModel):
    """Every constructor argument that sizes memory, with its default and its upper limit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_batch_size: int = Field(ge=1, le=1 << 20)
    vocab_size: int = Field(ge=2, le=1 << 21)
    vocab_size_padded: int
    max_seq_len: int = Field(ge=1, le=1 << 24)
    max_rows: int = Field(ge=1, le=1 << 20)
    max_logprobs: int = Field(default=20, ge=0, le=512)
    max_kept: int = Field(default=0, ge=0, le=1 << 21)
    max_draft_tokens: int = Field(default=8, ge=0, le=1024)
    max_beam_width: int = Field(default=1, ge=1, le=256)
    dense_bias: bool = False
    prompt_placeholders: bool = False
    max_bias_entries: int = Field(default=1024, ge=1, le=1 << 21)
    max_end_ids: int = Field(default=64, ge=1, le=1 << 16)
    max_word_tokens: int = Field(default=2048, ge=1, le=1 << 20)
    max_dry_window: int = Field(default=4096, ge=1, le=1 << 20)

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.vocab_size_padded < self.vocab_size:
            raise ValueError(
                f"vocab_size_padded={self.vocab_size_padded} must be at least "
                f"vocab_size={self.vocab_size}"
            )
        return self

    @property
    def table_width(self) -> int:
        """The length of a table with one entry per token.

        Rounded up, so that vocabularies of about the same size share their compiled kernels.
        """
        return -(-self.vocab_size // 2048) * 2048

    def require(self, limit: str, needed: int, what: str) -> None:
        """Refuse `what` if it needs more than the constructor argument `limit` provides."""
        if needed > getattr(self, limit):
            raise ValueError(
                f"{what} needs {limit}={needed}, but this was built with "
                f"{limit}={getattr(self, limit)}; raise that constructor argument"
            )

    def require_id(self, token: int, field: str) -> None:
        """Refuse a token id outside the vocabulary."""
        if not 0 <= token < self.vocab_size:
            raise ValueError(
                f"{field} holds the token id {token}; ids must be from 0 to {self.vocab_size - 1}"
            )
