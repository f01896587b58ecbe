"""Seeded random kernels, against Triton's interpreter.

They keep to where the interpreter is trustworthy: fp32 and int32, fixed loop bounds, and no float sums, whose order is
unspecified.
"""

import os
import random
import subprocess
import sys

import pytest
import torch
from helpers import assert_same_bits, import_source

import thinreduce as tr

KERNELS = 40
# {f} and {g} are floats, {i} and {j} integers. All are 16 x 16. Floats stay finite, and in range for a cast.
FLOAT_FORMS = [
    "{f} + {g}",
    "{f} - {g} * 0.75",
    "{f} * {g}",
    "{f} / (tl.abs({g}) + 1.0)",
    "tl.where({i} > {j}, {f}, {g})",
    "{f} - tl.max({g}, 1)[:, None]",
    "{f} * tl.min({g}, 0)[None, :] + 0.5",
    "tl.trans({f})",
    "tl.floor({f})",
    "tl.sqrt_rn(tl.abs({f}))",
    "({i} % 1000).to(tl.float32)",
    "tl.reshape(tl.trans(tl.reshape({f}, (4, 64))), (16, 16))",
    "tl.load(f_ptr + ({i} & 255), mask={j} > 0, other=2.5)",
]
INTEGER_FORMS = [
    "{i} + {j}",
    "{i} * {j}",
    "{i} ^ ({j} >> 3)",
    "({i} << ({j} & 15)) | 1",
    "{i} // (({j} & 63) + 1)",
    "tl.maximum({i}, {j})",
    "{i} - tl.sum({j}, 0)[None, :]",
    "{i} ^ tl.xor_sum({j}, 1)[:, None]",
    "tl.cumsum({i} & 255, 1)",
    "({f} < {g}).to(tl.int32) + {i}",
    "({f} * 100.0).to(tl.int32)",
    "{i}.to(tl.int8).to(tl.int32)",
    "tl.trans({i}) + offsets",
]
INTERPRET = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import random_kernels
floats, integers = torch.load(sys.argv[1] + "/inputs.pt")
results = []
for seed in range(int(sys.argv[2])):
    results.append((floats.clone(), integers.clone()))
    getattr(random_kernels, f"kernel_{seed}")[(1,)](floats, integers, *results[-1])
torch.save(results, sys.argv[1] + "/results.pt")
"""


def statements(choose, depth, count):
    for _ in range(count):
        names = {key: f"{kind}{choose.randrange(3)}" for key, kind in zip("fgij", "ffii", strict=True)}
        roll, target = choose.random(), choose.randrange(3)
        if depth < 2 and roll < 0.2:
            headers = [[f"for _n{depth} in range(3):"], [f"if tl.sum({names['i']} & 3) % 2 == 0:", "else:"]]
            for header in choose.choice(headers):
                yield header
                yield from (f"    {line}" for line in statements(choose, depth + 1, 3))
        elif roll < 0.3:
            yield "{f}, {g} = {g}, {f}".format(**names)
        elif roll < 0.65:
            # Adding zero hides the sign of a zero, which NumPy's minimum and negation treat differently.
            yield f"f{target} = tl.clamp({choose.choice(FLOAT_FORMS).format(**names)}, -1e4, 1e4) + 0.0"
        else:
            yield f"i{target} = {choose.choice(INTEGER_FORMS).format(**names)}"


def random_kernel(seed):
    body = ["offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]"]
    body += [f"{kind}{n} = tl.load({kind}_ptr + {n * 256} + offsets)" for kind in "fi" for n in range(3)]
    body += statements(random.Random(seed), 0, 12)
    body += [f"tl.store({kind}_out + {n * 256} + offsets, {kind}{n})" for kind in "fi" for n in range(3)]
    return f"@triton.jit\ndef kernel_{seed}(f_ptr, i_ptr, f_out, i_out):\n" + "".join(f"    {line}\n" for line in body)


@pytest.mark.integration
def test_random_kernels_match_the_interpreter(tmp_path):
    source = "import triton\nimport triton.language as tl\n\n" + "\n".join(map(random_kernel, range(KERNELS)))
    module = import_source(tmp_path, "random_kernels", source)
    inputs = torch.randn(768) * 4, torch.randint(-(2**31), 2**31, (768,), dtype=torch.int32)
    torch.save(inputs, tmp_path / "inputs.pt")
    command = [sys.executable, "-W", "ignore", "-c", INTERPRET, str(tmp_path), str(KERNELS)]
    subprocess.run(command, check=True, env={**os.environ, "TRITON_INTERPRET": "1"}, timeout=200)
    for seed, expected in enumerate(torch.load(tmp_path / "results.pt")):
        found = [torch.zeros_like(x) for x in inputs]
        tr.launch(getattr(module, f"kernel_{seed}"), 1, *inputs, *found)
        try:
            for ours, theirs in zip(found, expected, strict=True):
                assert_same_bits(ours, theirs)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{random_kernel(seed)}") from None
