"""Records the counts of the built-in kernels, which lets `predict` answer without compiling anything.

python -m thinreduce.experiments.model.record_counts
"""

import json

import triton

from .counts import ARCHITECTURE, RECORD, KernelCounts, built_in_plans, count_kernel


def main() -> None:
    lines = [f'  "{name}": {json.dumps(count_kernel(plan, ARCHITECTURE))}' for name, plan in built_in_plans()]
    header = f'"triton": "{triton.__version__}",\n "fields": {json.dumps(KernelCounts._fields)}'
    RECORD.write_text(f'{{\n {header},\n "kernels": {{\n' + ",\n".join(lines) + "\n }\n}\n")


if __name__ == "__main__":
    main()
