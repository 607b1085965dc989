"""Small tokenizers that need no download."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers


class Pieces:
    """A byte-level tokenizer. `strip` drops the first space, as SentencePiece does."""

    def __init__(self, pieces, strip=False):
        self.pieces = [p.encode() if isinstance(p, str) else p for p in pieces]
        self.strip = strip
        self.decoded = 0

    def decode(self, ids, skip_special_tokens):
        self.decoded += len(ids)
        pieces = [self.pieces[i] for i in ids]
        kept = [p for p in pieces if not (skip_special_tokens and p == b"<s>")]
        text = b"".join(kept).decode(errors="replace")
        return text.removeprefix(" ") if self.strip else text


def with_special(tokenizer):
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def byte_fallback(words):
    """Llama 2's kind. Ids below 256 are bytes; `words` follow, and then the special "<s>"."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + [w.replace(" ", "▁") for w in words]
    tokenizer = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return with_special(tokenizer)


def byte_level(pieces):
    """GPT-2's kind. Ids below 256 are bytes; `pieces` follow, and then the special "<s>"."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: chr(byte) for byte in printable}
    letters |= {b: chr(256 + i) for i, b in enumerate(b for b in range(256) if b not in letters)}
    pieces = [bytes([byte]) for byte in range(256)] + list(pieces)
    vocab = {"".join(letters[byte] for byte in piece): i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return with_special(tokenizer)
