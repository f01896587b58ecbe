"""Saves what tensor-parallel GPT-2 would all-reduce: each rank's partial sum of every row-parallel layer.

pip install ".[models]"
python examples/gpt2_partial_sums.py --ranks 2 --out gpt2.pt
thinreduce sweep size --input gpt2.pt
"""

import argparse
import pydoc_data.topics
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from thinreduce.experiments.row_parallel import split_over_ranks


def capture(model_name: str, text: str, ranks: int, tokens: int) -> torch.Tensor:
    """[ranks, layers, tokens, hidden], in the order that the layers run."""
    model = AutoModel.from_pretrained(model_name).eval()
    if model.config.n_head % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {model.config.n_head} attention heads")
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt", truncation=True, max_length=tokens)
    partial_sums: list[torch.Tensor] = []

    def record(layer: int, partials: Sequence[torch.Tensor]) -> torch.Tensor:
        stacked = torch.cat(list(partials))
        partial_sums.append(stacked.bfloat16())
        return stacked.sum(0, keepdim=True)

    with torch.no_grad(), split_over_ranks(model, ranks, record):
        model(**ids)
    return torch.stack(partial_sums, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 model's name or folder")
    parser.add_argument("--text", type=Path, help="default: a chapter of Python's manual")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--out", type=Path, default=Path("gpt2.pt"))
    options = parser.parse_args()
    text = options.text.read_text() if options.text else pydoc_data.topics.topics["execmodel"]
    partial_sums = capture(options.model, text, options.ranks, options.tokens)
    torch.save(partial_sums, options.out)
    print(f"Saved {tuple(partial_sums.shape)} to {options.out}")


if __name__ == "__main__":
    main()
