"""Runs Triton's own front end without a GPU, so that its type rules and error messages hold on the CPU too."""

from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.compiler import filter_traceback

from .ir import Module, parse
from .specialization import Specialization

# The CPU stands in for Hopper, the first generation whose FP8 casts are all native.
HOST_CAPABILITY = 90


def lower(specialization: Specialization, capability: int = HOST_CAPABILITY, simplified: bool = True) -> Module:
    """The kernel as Triton IR, inlined if `simplified`. Loops stay rolled, since unroll hints are meant for GPUs."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    options = backend.parse_options(specialization.options())
    context = ir.context()
    ir.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    try:
        module = specialization.source().make_ir(target, options, codegen, backend.get_module_map(), context)
    except Exception as error:
        filter_traceback(error)
        raise
    if simplified:
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        # Triton's own way with block pointers, and with descriptors on GPUs that lack TMA.
        if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # From 3.8 on, none reach the IR.
            passes.ttir.add_rewrite_tensor_pointer(manager)
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
        passes.common.add_canonicalizer(manager)
        passes.common.add_cse(manager)
        passes.common.add_symbol_dce(manager)
        manager.run(module, "thinreduce")
    # The bindings have no switch for generic syntax, but MLIR falls back to it for a module that does not verify,
    # and an attribute without a dialect prefix is enough for that.
    module.set_attr("generic", ir.builder(context).get_unit_attr())
    return parse(str(module))
