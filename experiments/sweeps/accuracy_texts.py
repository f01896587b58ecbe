"""The texts that `accuracy` measures on and calibrates with."""

import itertools
import pydoc_data.topics
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...configs.formats.results import PathLike
from ...configs.formats.text_files import MAX_PROSE_BYTES, stream_text
from ..harness.arguments import as_list

# Every Python has these chapters of its manual, so the default needs no download.
_DEFAULT_TOPICS = ("execmodel", "objects", "compound")
_MAX_TOKEN_CHARACTERS = 256  # Far more than any text averages. It spares the tokenizer the rest of a long file.
_PASSAGE_LETTERS = 100  # About a sentence, which unrelated texts do not share.


def default_texts() -> dict[str, str]:
    return {f"Python's manual: {topic}": pydoc_data.topics.topics[topic] for topic in _DEFAULT_TOPICS}


def read_texts(argument: str, files: PathLike | Sequence[PathLike], tokens: int) -> dict[str, str]:
    """The start of each file, with enough text for this many tokens."""
    paths = [Path(path) for path in as_list(argument, files)]
    names = [path.name for path in paths]
    texts = {}
    for path in paths:
        content = ""
        for block in stream_text(path, MAX_PROSE_BYTES):
            if block.count("\0") > 256:  # An export may leave a few in a text.
                raise ValueError(f"{path} is not a text file")
            if len(content := content + block) >= _characters(tokens):
                break
        texts[path.name if names.count(path.name) == 1 else str(path)] = re.sub(r"\r\n?", "\n", content)
    return texts


def _characters(tokens: int) -> int:
    return max(tokens, 1024) * _MAX_TOKEN_CHARACTERS


def tokenize(tokenizer: Any, texts: Mapping[str, str], tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The first `tokens` of each text, as [1, tokens]."""
    found = {}
    for name, content in texts.items():
        start = content[: _characters(tokens)]
        found[name] = tokenizer(start, return_tensors="pt", truncation=True, max_length=tokens)["input_ids"].to(device)
        if found[name].shape[1] < 2:
            raise ValueError(f"{name} has fewer than two tokens, so nothing in it can be predicted")
    return found


def require_held_out(tokenizer: Any, texts: Mapping[str, torch.Tensor], samples: Mapping[str, torch.Tensor]) -> None:
    """Compares letters and digits alone, so that an excerpt or a reformatted copy is found too."""

    def letters(ids: torch.Tensor) -> str:
        return "".join(filter(str.isalnum, tokenizer.decode(ids[0], skip_special_tokens=True).casefold()))

    for text, sample in itertools.product(texts, samples):
        shorter, longer = sorted(map(letters, (texts[text], samples[sample])), key=len)
        starts = range(max(1, len(shorter) - _PASSAGE_LETTERS + 1))
        if any(shorter[start : start + _PASSAGE_LETTERS] in longer for start in starts):
            raise ValueError(
                f"{text} shares a passage with the calibration text {sample}, which would overstate the gain: "
                "calibrate on another text"
            )
