"""Tries a user's codec in Triton's front end, so that a mistake is reported in one sentence."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError

from ...configs.codec import Codec, returned_names, sent_with_codes, takes_context
from ...toolchain.frontend import lower
from ...toolchain.specialization import Int32, source_digest, specialize

_GROUP_COUNTS = (8, 4)  # Two, so that a function that assumes one of them is found.
_passed: set[str] = set()


def require_contract(codec: Codec, group_size: int) -> None:
    for trial in (_Trial(codec, groups, group_size) for groups in _GROUP_COUNTS):
        if trial.cache_key in _passed:
            continue
        parameters = [Int32(each) if isinstance(each, int) else each for each in codec.parameters.values()]
        try:
            lower(specialize(_trial_kernel, (tuple(parameters), tl.constexpr(trial))), simplified=False)
        except CompilationError as error:
            raise ValueError(f"{codec}: {trial.complaint or _summarize(error)}") from None
        _passed.add(trial.cache_key)


class _Trial:
    def __init__(self, codec: Codec, groups: int, group_size: int) -> None:
        self.codec, self.shape, self.complaint = codec, [groups, group_size], ""
        sources = source_digest(codec.encode), source_digest(codec.decode)
        kinds = {name: getattr(each, "dtype", type(each)) for name, each in codec.parameters.items()}
        self.cache_key = f"{sources} {codec.bits} {sent_with_codes(codec)} {returned_names(codec)} {kinds} {self.shape}"

    def run(self, parameters: tl.tuple, semantic: Any, generator: Any) -> None:
        codec, names, groups = self.codec, returned_names(self.codec), self.shape[0]

        def filled(shape: Any, dtype: torch.dtype) -> tl.tensor:
            return tl.full(list(shape), 0, getattr(tl, str(dtype).removeprefix("torch.")), _semantic=semantic)

        fields = {"seed": filled([], torch.int32), "positions": filled(self.shape, torch.int64)}
        fields |= dict(zip(codec.parameters, parameters, strict=True))
        context = tl.tuple(list(fields.values()), tl.tuple_type([each.type for each in fields.values()], list(fields)))

        def call(role: str, expected: list[str], *arguments: tl.tensor) -> Any:
            function = getattr(codec, role)
            arguments += (context,) if takes_context(function) else ()
            try:
                function.signature.bind(*arguments)
            except TypeError:
                self._fail(
                    f"{role} must take ({', '.join(expected)}), optionally followed by context, "
                    f"and takes ({', '.join(function.arg_names)})"
                )
            try:
                return generator.call_JitFunction(function, list(arguments), {})
            except CompilationError as error:
                self._fail(f"{role} does not compile for a tile of shape {self.shape}: {_summarize(error)}")

        encoded = call("encode", ["values"], filled(self.shape, torch.float32))
        count = len(encoded) if isinstance(encoded, tl.tuple) else int(isinstance(encoded, tl.tensor))
        if count != len(names):
            self._fail(f"encode must return ({', '.join(names)}), and returns {count} value(s)")
        self._require_shape("encode must return codes", encoded[0], self.shape)
        if codec.bits and encoded[0].dtype.is_fp8():
            self._fail("encode must return codes as integers, not FP8: use .to(tl.uint8, bitcast=True)")
        sent = sent_with_codes(codec)
        for each, found in zip(sent, encoded.values[1:], strict=False):
            if codec.group_values or not isinstance(found, tl.tensor) or found.numel != 1:  # One scale is broadcast.
                self._require_shape(f"encode must return {each.name}", found, list(each.shape(groups)))
        scales = [filled(each.shape(groups), each.dtype) for each in sent] or [filled([groups], torch.float32)]
        decoded = call("decode", names, filled(self.shape, torch.uint8 if codec.bits else torch.float32), *scales)
        self._require_shape("decode must return values", decoded, self.shape)
        if decoded.dtype.primitive_bitwidth > 32 or (codec.rotated and decoded.dtype.primitive_bitwidth != 32):
            self._fail(f"decode must return fp32 values, not {decoded.dtype}")

    def _require_shape(self, subject: str, found: Any, wanted: list[int]) -> None:
        shape = [int(size) for size in found.shape] if isinstance(found, tl.tensor) else None
        if shape != wanted:
            what = f"one of shape {shape}" if shape is not None else f"a {type(found).__name__}"
            self._fail(f"for values of shape {self.shape}, {subject} as a tensor of shape {wanted}, not {what}")

    def _fail(self, complaint: str) -> None:
        self.complaint = complaint
        raise ValueError(complaint)


@tl.core.builtin
def _run(trial: tl.constexpr, parameters: tl.tuple, _semantic: Any = None, _generator: Any = None) -> None:
    trial.value.run(parameters, _semantic, _generator)


@triton.jit
def _trial_kernel(parameters: tl.tuple, TRIAL: tl.constexpr) -> None:
    _run(TRIAL, parameters)


def _summarize(error: BaseException) -> str:
    """The innermost reason, and the innermost line that is not Triton's own."""
    reason, line = "", ""
    cause: BaseException | None = error.__cause__ or error
    while cause is not None:
        if isinstance(cause, CompilationError):
            reason = cause.error_message or reason
            is_own = cause.src and not _is_tritons(cause.src)
            line = cause.src.splitlines()[cause.node.lineno - 1].strip() if is_own else line
        cause = cause.__cause__
    return f"{' '.join(reason.split())[:300]}, in `{line}`"


def _is_tritons(source: str) -> bool:
    name = source.partition("def ")[2].partition("(")[0]
    return any(
        getattr(each, "src", None) == source
        for each in (getattr(tl.standard, name, None), getattr(tl.random, name, None))
    )
