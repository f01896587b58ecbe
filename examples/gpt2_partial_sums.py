"""Saves what tensor-parallel GPT-2 would all-reduce: each rank's partial sum of every row-parallel layer.

pip install ".[models]"
python examples/gpt2_partial_sums.py --ranks 2 --out gpt2.pt
thinreduce sweep size --input gpt2.pt
"""

import argparse
import functools
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer


def capture(model_name: str, text: str, ranks: int, tokens: int) -> torch.Tensor:
    """[ranks, layers, tokens, hidden], in the order that the layers run."""
    model = AutoModel.from_pretrained(model_name).eval()
    if model.config.n_head % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {model.config.n_head} attention heads")
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt", truncation=True, max_length=tokens)
    partial_sums: list[torch.Tensor] = []
    for name, module in model.named_modules():
        if name.endswith("c_proj"):
            module.register_forward_pre_hook(functools.partial(_record, partial_sums, ranks))
    with torch.no_grad():
        model(**ids)
    return torch.stack(partial_sums, dim=1)


def _record(partial_sums: list[torch.Tensor], ranks: int, layer: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
    # GPT-2 stores weights as [in, out]. Each rank multiplies its slice of the input by its rows.
    slices = zip(args[0][0].chunk(ranks, dim=1), layer.get_parameter("weight").chunk(ranks), strict=True)
    partial_sums.append(torch.stack([x @ weight for x, weight in slices]).bfloat16())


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
