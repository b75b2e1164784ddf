"""The process-wide state of torch during a run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from chirpmark.core.threads import get_thread_count


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Give a run the same torch settings whatever the caller's are, and then restore those."""
    cudnn = torch.backends.cudnn
    settings: list[tuple[Callable[[], Any], Callable[[Any], object], object]] = [
        (torch.get_num_threads, torch.set_num_threads, get_thread_count()),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        (lambda: cudnn.benchmark, lambda value: setattr(cudnn, "benchmark", value), False),
    ]
    with ExitStack() as stack:
        for get_value, set_value, value in settings:
            stack.callback(set_value, get_value())
            set_value(value)
        stack.callback(_restore_determinism, *_get_determinism())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


def _get_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _restore_determinism(is_enabled: bool, warn_only: bool) -> None:
    # Only `trainer.deterministic` changes it, and the setter imports torch's compiler.
    if _get_determinism() != (is_enabled, warn_only):
        torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)
