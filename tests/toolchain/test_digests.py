"""Ranks compare their kernels' digests, so those must go by the source alone."""

from helpers import import_source

from thinreduce.toolchain.specialization import source_digest

CALLEE = "import triton, triton.language as tl\nSTEP = tl.constexpr({})\n@triton.jit\ndef step():\n    return STEP\n"
CALLER = "import triton\n@triton.jit\ndef kernel():\n    return first() + second()\n"


def digest(folder, steps=(1, 2), second_is_lower=False, hashed_before=False):
    """Of a kernel whose two callees each have a global named STEP."""
    folder.mkdir()
    modules = [import_source(folder, f"callee{index}", CALLEE.format(0)) for index in range(2)]
    modules.sort(key=lambda module: id(vars(module)), reverse=second_is_lower)
    for module, step in zip(modules, steps, strict=True):
        module.STEP = module.tl.constexpr(step)
    caller = import_source(folder, "caller", CALLER)
    caller.first, caller.second = (module.step for module in modules)
    if hashed_before:
        source_digest(caller.second)
    return source_digest(caller.kernel)


def test_a_digest_depends_on_neither_addresses_nor_what_was_hashed_before(tmp_path):
    plain = digest(tmp_path / "plain")
    assert plain == digest(tmp_path / "swapped", second_is_lower=True) == digest(tmp_path / "later", hashed_before=True)
    assert plain != digest(tmp_path / "edited", steps=(1, 3))
