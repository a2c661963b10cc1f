"""The base class of layers and models."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from hangsafe._base import capturing
from hangsafe._base.capturing import thread
from hangsafe._base.checks import keywords
from hangsafe._base.hooks import Hook, RemovableHandle, register
from hangsafe._device import dtypes
from hangsafe._tensor.modes import no_grad
from hangsafe._tensor.ops.convert import parse_to, transfer
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import hooks, state, tables
from hangsafe.nn.parameter import Buffer, Parameter, clear_gradient
from hangsafe.nn.tables import Made

M = TypeVar("M", bound="Module")


class Module:
    """A layer or a model. Subclasses assign their parameters and submodules to attributes, and define `forward`.

    Subclasses use any name that PyTorch leaves free, so helpers here are functions and not private methods.
    """

    training = True
    _version = 1
    _seen_by_capture: Mapping[str, object] = {}
    _parameters = Made()
    _buffers = Made()
    _modules = Made()
    _forward_pre_hooks = Made()
    _forward_hooks = Made()
    _backward_pre_hooks = Made()
    _backward_hooks = Made()
    _state_dict_pre_hooks = Made()
    _state_dict_hooks = Made()
    _load_state_dict_pre_hooks = Made()
    _load_state_dict_post_hooks = Made()

    @functools.cached_property
    def _non_persistent_buffers_set(self) -> set[str]:
        return set()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for table in tables.MEMBERS:  # for code that looks in `__dict__`
            getattr(self, table)
        super().__init__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} was called, but it does not define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.step is not None:
            tables.declare(self, thread.step)
        if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks:
            return hooks.call(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" or isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        elif name in tables.ALL:
            tables.replace(self, name, value)
        elif isinstance(value, Parameter):
            _put(self, "_parameters", name, value)
        elif isinstance(value, Module) and self._parameters.get(name) is None:
            _put(self, "_modules", name, value)
        elif (table := next((each for each in tables.MEMBERS if name in getattr(self, each)), None)) is not None:
            expected = {"_parameters": Parameter, "_buffers": Tensor, "_modules": Module}[table]
            if value is None or isinstance(value, expected):
                _put(self, table, name, value)
            elif getattr(self, table)[name] is None and table != "_buffers":
                delattr(self, name)
                setattr(self, name, value)
            else:
                raise TypeError(
                    f"{type(self).__name__}.{name}: got {type(value).__name__}, expected a {expected.__name__} or None"
                )
        elif isinstance(value, Buffer):
            self.__dict__.pop(name, None)
            self.register_buffer(name, value, value.persistent)
        else:
            is_change = self.__dict__.get(name, self) is not value
            object.__setattr__(self, name, value)
            if is_change:
                tables.note(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for table in tables.MEMBERS:
            getattr(self, table).pop(name, None)
        self._non_persistent_buffers_set.discard(name)
        tables.note(self, name, None)

    def __getstate__(self) -> dict[str, Any]:
        _ = self._parameters  # which tells this format from that of version 0.1
        return self.__dict__.copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_parameters" in state or "_settings" not in state:
            return tables.adopt(self, state)
        tables.adopt(self, tables.upgraded(state, lambda value: isinstance(value, Parameter)))
        tables.upgrade_hooks(self)

    @keywords
    def register_parameter(self, name: str, param: Parameter | None) -> None:
        _check_new(self, "register_parameter", name, "_parameters")
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"register_parameter: got {type(param).__name__}, expected a Parameter or None")
        _put(self, "_parameters", name, param)

    @keywords
    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that moves with the module but is not trained. If `persistent`, it is in the state dict."""
        _check_new(self, "register_buffer", name, "_buffers")
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"register_buffer: got {type(tensor).__name__}, expected a tensor or None")
        _put(self, "_buffers", name, tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    @keywords
    def add_module(self, name: str, module: Module | None) -> None:
        _check_new(self, "add_module", name, "_modules")
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: got {type(module).__name__} for {name!r}, expected a Module")
        _put(self, "_modules", name, module)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    @keywords
    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. A result other than None replaces the arguments."""
        return register(self._forward_pre_hooks, hooks.WithOptions(hook, True) if with_kwargs else hook, prepend)

    @keywords
    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. A result other than None replaces the output."""
        hook = hooks.WithOptions(hook, with_kwargs, always_call) if with_kwargs or always_call else hook
        return register(self._forward_hooks, hook, prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_output)`. A result other than None replaces those gradients."""
        return register(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)`. A result other than None replaces `grad_input`."""
        return register(self._backward_hooks, hook, prepend)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        message = "register_backward_hook acts as register_full_backward_hook: grad_input is of the module's inputs"
        warnings.warn(message, FutureWarning, stacklevel=2)
        return self.register_full_backward_hook(hook)

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return register(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return register(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> RemovableHandle:
        return register(self._load_state_dict_pre_hooks, hook if with_module else hooks.WithoutModule(hook))

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return register(self._load_state_dict_post_hooks, hook)

    def _writes_buffers_in_replicas(self) -> bool:
        """If not, replicas on one device share this module's buffers, and need no copies."""
        return True

    @keywords
    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        if thread.step is not None:
            tables.declare(self, thread.step)
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, child in self._modules.items():
                if child is not None:
                    yield from child.named_modules(memo, _join(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _members(self, "_modules", "", recurse=False, remove_duplicate=True)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    @keywords
    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return _members(self, "_parameters", prefix, recurse, remove_duplicate)

    @keywords
    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    @keywords
    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _members(self, "_buffers", prefix, recurse, remove_duplicate)

    @keywords
    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        return _find(self, "submodule", "_modules", target) if target else self

    def get_parameter(self, target: str) -> Parameter:
        return _find(self, "parameter", "_parameters", target)

    def get_buffer(self, target: str) -> Tensor:
        return _find(self, "buffer", "_buffers", target)

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        path, _, name = target.rpartition(".")
        if strict:
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def apply(self: M, fn: Callable[[Module], object]) -> M:
        """Calls `fn` on every submodule, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    @keywords
    def train(self: M, mode: bool = True) -> M:
        if not isinstance(mode, bool):
            raise TypeError(f"train: got {mode!r}, expected True or False")
        capturing.assign(self, "training", mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        return self.train(False)

    @keywords
    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    @keywords
    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            clear_gradient(parameter, set_to_none)

    @keywords
    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """Parameters and persistent buffers by name. The tensors share memory with the module's."""
        if thread.step is not None:
            tables.declare(self, thread.step)
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        for hook in list(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in list(self._state_dict_hooks.values()):
            replaced = hook(self, destination, prefix, metadata)
            destination = destination if replaced is None else replaced
        return destination

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in state.own_tensors(self).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if (get_extra_state := getattr(type(self), "get_extra_state", None)) is not None:
            destination[prefix + state.EXTRA] = get_extra_state(self)

    @keywords
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copies tensors or NumPy arrays in. If they do not fit, raises and leaves the module as it was."""
        is_plain = not any(
            type(module)._load_from_state_dict is not Module._load_from_state_dict
            or hasattr(type(module), "set_extra_state")
            or module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            for module in self.modules()
        )
        return state.load(self, state_dict, strict, assign, is_plain)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        keys = state.IncompatibleKeys(*((missing_keys, unexpected_keys) if strict else ([], [])))
        error_msgs += state.load_own(self, state_dict, prefix, local_metadata, keys)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """Gives each parameter, gradient and buffer the memory of `fn` of it. They stay the same objects."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for tensor in _with_gradients([*self._parameters.values(), *self._buffers.values()]):
            with no_grad():
                new = fn(tensor)
            if new._array is not tensor._array:
                tensor.data = new
        return self

    def to(self: M, *args: Any, **kwargs: Any) -> M:
        """Moves or casts in place, with the arguments of `Tensor.to`. Only floating-point tensors are cast."""
        backend, dtype = parse_to(args, kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to: got {dtype}, expected a floating-point type")

        def convert(tensor: Tensor) -> Tensor:
            x = tensor._array
            new = transfer(x, backend or x.backend, dtype if dtype and x.dtype.is_floating_point else x.dtype)
            return tensor if new is x else Tensor(new)

        # Everything is converted before anything is replaced, so running out of memory leaves the module whole.
        converted = {tensor: convert(tensor) for tensor in _with_gradients([*self.parameters(), *self.buffers()])}
        return self._apply(lambda tensor: converted[tensor] if tensor in converted else convert(tensor))

    def type(self: M, dst_type: Any) -> M:
        return self._apply(lambda tensor: tensor.type(dst_type))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, as `hs.compile` does."""

    def cpu(self: M) -> M:
        return self.to("cpu")

    def cuda(self: M, device: Any = None) -> M:
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def float(self: M) -> M:
        return self.to(dtypes.float32)

    def double(self: M) -> M:
        return self.to(dtypes.float64)

    def half(self: M) -> M:
        return self.to(dtypes.float16)

    def bfloat16(self: M) -> M:
        return self.to(dtypes.bfloat16)

    def extra_repr(self) -> str:
        """What `repr` shows between the brackets, before any submodules."""
        return ""

    def _get_name(self) -> str:
        return type(self).__name__

    def _show(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if not self._modules and len(lines) < 2:
            return f"{self._get_name()}({''.join(lines)})"
        for name, child in self._modules.items():
            lines += f"({name}): {child!r}".splitlines()
        return "\n  ".join([f"{self._get_name()}(", *lines]) + "\n)"


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _put(module: Module, table: str, name: str, value: Any) -> None:
    for other in tables.MEMBERS:
        if other != table:
            getattr(module, other).pop(name, None)
    getattr(module, table)[name] = value
    vars(module)[name] = value  # a table that a subclass has unpickled itself is a plain dict


def _check_new(module: Module, caller: str, name: str, table: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{caller}: got the name {name!r}, expected a string")
    if not name or "." in name:
        raise KeyError(f"{caller}: got the name {name!r}, expected one that is not empty and has no dot")
    if name not in getattr(module, table) and getattr(module, name, None) is not None:
        raise KeyError(f"{caller}: {type(module).__name__} already has an attribute {name!r}")


def _members(root: Module, table: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
    seen = set()
    for path, module in (
        root.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, root)]
    ):
        for name, member in list(getattr(module, table).items()):
            if member is not None and not (remove_duplicate and id(member) in seen):
                seen.add(id(member))
                yield _join(path, name), member


def _find(root: Module, kind: str, table: str, target: str) -> Any:
    path, _, name = target.rpartition(".")
    owner = root.get_submodule(path)
    if (found := getattr(owner, table).get(name)) is None:
        raise AttributeError(f"get_{kind}: {type(owner).__name__} has no {kind} {name!r} ({target!r})")
    return found


def _with_gradients(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [each for tensor in tensors if tensor is not None for each in (tensor, tensor._grad) if each is not None]
