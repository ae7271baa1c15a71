"""What Dynamo tells a backend, and the guards that a backend can add."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext

from ipu_dynamo.overrides import on_this_thread

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_weight(placeholder: torch.fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def input_expression(placeholder: torch.fx.Node) -> str:
    """How Dynamo reaches an input of its graph from the user's frame, such as `L['x']`."""
    source = getattr(placeholder, "_dynamo_source", None)
    return placeholder.name if source is None else source.name


def dynamo_input_of(placeholder: torch.fx.Node) -> int | None:
    """The position of the input of Dynamo's graph that one of AOT autograd's is, or is a tensor subclass's part of."""
    description = placeholder.meta.get("desc")
    while hasattr(description, "base"):
        description = description.base  # type: ignore[union-attr]
    return getattr(description, "idx", None)


def guard_forward_mode() -> None:
    """Have Dynamo compile the present frame again when it is called at another level of forward-mode AD."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def guard_module_hooks() -> None:
    """Have Dynamo compile the present frame again when a module gets its first hook. It would ignore that."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    context = TracingContext.try_get()
    guards: Any = [] if context is None else context.guards_context.dynamo_guards
    skipped = [guard for guard in guards if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]
    for guard in skipped:
        install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    if skipped and not is_compiling_ahead_of_time():  # which cannot save a guard of ours
        has_hooks = torch.nn.modules.module._has_any_global_hook
        had_hooks = bool(has_hooks())
        guard_while(lambda: bool(has_hooks()) is had_hooks, "there are hooks for all modules, or none, as before")


def reporting_compilation() -> AbstractContextManager[None]:
    """Make `torch.compiler.is_compiling()` true on this thread, so that libraries skip data-dependent shortcuts."""
    if "_is_compiling_flag" in vars(torch.compiler):  # Later releases keep a flag for each thread.
        return on_this_thread([(torch.compiler, "_is_compiling_flag", True)])
    return torch.compiler._compile_session_context()


def running_ddp_module() -> Any:
    """The DistributedDataParallel whose forward pass is running, if any."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def guard_while(holds: Callable[[], bool], description: str) -> None:
    """Have Dynamo compile the present frame again when it is called and the condition no longer holds."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(add_guard))


def hidden_from_dynamo(function: _Function) -> _Function:
    """Dynamo starts no frame at it, nor at anything that it calls. `torch.compiler.disable` would slow each call.

    A `backward()` within a compiled function runs while Dynamo is looking for frames.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_for_dynamo(error: Exception) -> bool:
    """Whether it is how tracing tells Dynamo to start again, or to give up on a frame."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def is_compiling_ahead_of_time() -> bool:
    """Whether `aot_compile` is what called the backend."""
    from torch._functorch import config

    return config.force_autograd_cache and config.bypass_autograd_cache_key


def serializable_callable() -> type:
    from torch._dynamo.aot_compile_types import SerializableCallable

    return SerializableCallable
