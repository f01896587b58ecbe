"""Records the counts of the built-in kernels, which lets `predict` answer without compiling anything.

python -m thinreduce.experiments.model.record_counts
"""

import json

import triton

from .counts import ARCHITECTURE, RECORD, KernelCounts, built_in_plans, count_kernel


def main() -> None:
    counts = {name: [count_kernel(plan, ARCHITECTURE) for plan in plans] for name, plans in built_in_plans()}
    lines = [f'  "{name}": {json.dumps(each)}' for name, each in counts.items()]
    header = f'"triton": "{triton.__version__}",\n "fields": {json.dumps(KernelCounts._fields)}'
    RECORD.write_text(f'{{\n {header},\n "kernels": {{\n' + ",\n".join(lines) + "\n }\n}\n")


if __name__ == "__main__":
    main()
