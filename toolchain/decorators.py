"""`triton.autotune` and `triton.heuristics`, as the keyword arguments that they add to a launch.

Nothing is timed. Ranks would each find their own fastest config, and would run a collective different numbers of times.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import JITFunction


def candidates(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[JITFunction, dict[str, Any]]]:
    """The function under the decorators, with each set of keyword arguments that they allow, the preferred one first.

    A config's hook may change the arguments, so each candidate is valid only until the next is asked for.
    """
    if isinstance(kernel, JITFunction):
        if kernel.is_gluon():
            raise TypeError(f"{kernel.__name__} is a Gluon kernel, and only @triton.jit kernels are supported")
        yield kernel, kwargs
    elif isinstance(kernel, Heuristics):
        kwargs = dict(kwargs)
        for name, heuristic in kernel.values.items():
            kwargs[name] = heuristic(_by_name(kernel, args) | kwargs)
        yield from candidates(kernel.fn, args, kwargs)
    elif isinstance(kernel, Autotuner):
        for config in _ranked_configs(kernel, args, kwargs):
            if both := sorted(kwargs.keys() & config.all_kwargs().keys()):
                raise TypeError(
                    f"{kernel.base_fn.__name__}: triton.autotune sets {', '.join(both)}, so a launch cannot"
                )
            configured = kwargs | config.all_kwargs()
            if config.pre_hook:
                config.pre_hook(_by_name(kernel, args) | configured)
            kernel.best_config = config
            yield from candidates(kernel.fn, args, configured)
    else:
        raise TypeError(
            f"kernel must be a @triton.jit function, alone or under triton.autotune or triton.heuristics, "
            f"not {type(kernel).__name__} (TRITON_INTERPRET=1 is not supported)"
        )


def _ranked_configs(tuner: Autotuner, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Config]:
    # The tuner's own `prune_configs` keeps the arguments in an attribute, which ranks that are threads would share.
    configs, named = list(tuner.configs), _by_name(tuner, args)
    if len(configs) == 1:
        return configs
    if tuner.early_config_prune:
        configs = list(tuner.early_config_prune(configs, named, **kwargs) or ())
    if not configs:
        raise ValueError(f"{tuner.base_fn.__name__}: early_config_prune left no config for these arguments")
    if tuner.perf_model:
        configs.sort(key=lambda config: tuner.perf_model(**(named | kwargs | config.all_kwargs())))
    return configs


def _by_name(kernel: Autotuner | Heuristics, args: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(kernel.arg_names, args, strict=False))
