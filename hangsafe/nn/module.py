"""The base class of layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from hangsafe._base import capturing
from hangsafe._base.capturing import thread
from hangsafe._base.checks import keywords
from hangsafe._device import dtypes
from hangsafe._tensor.ops.convert import parse_to, transfer
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import state
from hangsafe.nn.parameter import Parameter, clear_gradient

M = TypeVar("M", bound="Module")
Hook = Callable[..., Any]


class RemovableHandle:
    """One registered hook."""

    def __init__(self, module: Module, table: str, hook: Hook) -> None:
        self._module, self._table, self._hook = module, table, hook
        setattr(module, table, (*getattr(module, table), self))

    def remove(self) -> None:
        handles = getattr(self._module, self._table)
        setattr(self._module, self._table, tuple(handle for handle in handles if handle is not self))

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Module:
    """A layer or a model. Subclasses assign their parameters and submodules to attributes, and define `forward`.

    Those are ordinary attributes, so reading one costs nothing extra. The tables below are replaced and never changed
    in place, which lets a captured step keep the one that it saw.
    """

    training = True
    _modules: Mapping[str, Module] = {}
    _buffers: Mapping[str, bool] = {}  # whether each is in the state dict
    _settings: Mapping[str, object] = {}  # compares equal for as long as the attributes hold the same things
    _pre_hooks: tuple[RemovableHandle, ...] = ()
    _hooks: tuple[RemovableHandle, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} was called, but it does not define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.step is not None:
            self._declare(thread.step)
        if self._hooks or self._pre_hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for handle in self._pre_hooks:
            replaced = handle._hook(self, args)
            if replaced is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
        output = self.forward(*args, **kwargs)
        for handle in self._hooks:
            replaced = handle._hook(self, args, output)
            if replaced is not None:
                output = replaced
        return output

    def _declare(self, step: capturing.CapturedStep) -> None:
        """Tells a captured step what it depends on. Submodules count even if they are only indexed, never called."""
        if (id(self), "_settings") in step.guards:
            return
        capturing.depends_on(self, "training", "_settings")
        for child in self._modules.values():
            child._declare(step)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":
            self.__dict__[name] = value
            return
        old = self.__dict__.get(name)
        if value is not None:
            self._check_replacement(name, old, value)
        object.__setattr__(self, name, value)
        if value is not old or name not in self._settings:
            self._note_change(name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self.__dict__["_buffers"] = _without(self._buffers, name)
        self._note_change(name, None)

    def _check_replacement(self, name: str, old: Any, value: Any) -> None:
        if isinstance(old, Parameter):
            expected: type = Parameter
        elif isinstance(old, Module):
            expected = Module
        elif name in self._buffers:
            expected = Tensor
        else:
            return
        if not isinstance(value, expected):
            raise TypeError(
                f"{type(self).__name__}.{name}: got {type(value).__name__}, expected a {expected.__name__} or None"
            )

    def _note_change(self, name: str, value: Any) -> None:
        if isinstance(value, Module) and self.__dict__.get(name) is value:
            self.__dict__["_modules"] = {**self._modules, name: value}
        elif name in self._modules:
            self.__dict__["_modules"] = _without(self._modules, name)
        # What a step sets itself, such as a count of calls, would otherwise have it captured anew for ever.
        if thread.step is None:
            self.__dict__["_settings"] = {**self._settings, name: value if _is_plain(value) else object()}

    def _check_new_name(self, caller: str, name: str, replaces: bool) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{caller}: got the name {name!r}, expected a string")
        if not name or "." in name:
            raise KeyError(f"{caller}: got the name {name!r}, expected one that is not empty and has no dot")
        if not replaces and getattr(self, name, None) is not None:
            raise KeyError(f"{caller}: {type(self).__name__} already has an attribute {name!r}")

    @keywords
    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._check_new_name("register_parameter", name, isinstance(self.__dict__.get(name), Parameter))
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"register_parameter: got {type(param).__name__}, expected a Parameter or None")
        setattr(self, name, param)

    @keywords
    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that moves with the module but is not trained. If `persistent`, it is in the state dict."""
        self._check_new_name("register_buffer", name, name in self._buffers)
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"register_buffer: got {type(tensor).__name__}, expected a tensor or None")
        self.__dict__["_buffers"] = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    @keywords
    def add_module(self, name: str, module: Module | None) -> None:
        self._check_new_name("add_module", name, name in self._modules)
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: got {type(module).__name__} for {name!r}, expected a Module")
        setattr(self, name, module)

    def register_forward_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. A result other than None replaces the arguments."""
        return RemovableHandle(self, "_pre_hooks", hook)

    def register_forward_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. A result other than None replaces the output."""
        return RemovableHandle(self, "_hooks", hook)

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return [
            (name, value)
            for name, value in self.__dict__.items()
            if isinstance(value, Parameter) and name not in self._buffers
        ]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, self.__dict__[name]) for name in self._buffers if self.__dict__[name] is not None]

    def _writes_buffers_in_replicas(self) -> bool:
        """If not, replicas on one device share this module's buffers, and need no copies."""
        return True

    def _walk(self, prefix: str, seen: set[int] | None) -> Iterator[tuple[str, Module]]:
        if thread.step is not None:
            self._declare(thread.step)
        if seen is not None:
            if id(self) in seen:
                return
            seen.add(id(self))
        yield prefix, self
        for name, child in self._modules.items():
            yield from child._walk(_join(prefix, name), seen)

    def _members(self, own: Callable[[Module], list[Any]], prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(prefix=prefix) if recurse else [(prefix, self)]:
            for name, member in own(module):
                if id(member) not in seen:
                    seen.add(id(member))
                    yield _join(path, name), member

    @keywords
    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        return self._walk(prefix, set() if remove_duplicate else None)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._members(lambda module: list(module._modules.items()), "", recurse=False)

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    @keywords
    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._members(Module._own_parameters, prefix, recurse)

    @keywords
    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    @keywords
    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._members(Module._own_buffers, prefix, recurse)

    @keywords
    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        module = self
        for name in target.split(".") if target else ():
            if name not in module._modules:
                raise AttributeError(f"get_submodule: {type(module).__name__} has no submodule {name!r} ({target!r})")
            module = module._modules[name]
        return module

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
        for child in self._modules.values():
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

    def _state(self, prefix: str) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, module in self._walk("", None):
            saved = [(name, buffer) for name, buffer in module._own_buffers() if module._buffers[name]]
            for name, tensor in [*module._own_parameters(), *saved]:
                tensors[prefix + _join(path, name)] = tensor
        return tensors

    @keywords
    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Parameters and persistent buffers by name. The tensors share memory with the module's."""
        return {key: tensor if keep_vars else tensor.detach() for key, tensor in self._state(prefix).items()}

    @keywords
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> state.IncompatibleKeys:
        """Copies tensors or NumPy arrays in. If they do not fit, raises and leaves the module as it was."""
        return state.load(type(self).__name__, self._state(""), state_dict, strict)

    def to(self: M, *args: Any, **kwargs: Any) -> M:
        """Moves or casts in place, with the arguments of `Tensor.to`. Only floating-point tensors are cast."""
        backend, dtype = parse_to(args, kwargs)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to: got {dtype}, expected a floating-point type")
        # Everything is converted before anything is replaced, so running out of memory leaves the module whole.
        converted = []
        for tensor in [*self.parameters(), *self.buffers()]:
            for member in (tensor,) if tensor._grad is None else (tensor, tensor._grad):
                array = member._array
                new_backend = backend or array.backend
                new_dtype = dtype if dtype is not None and array.dtype.is_floating_point else array.dtype
                if new_backend is not array.backend or new_dtype is not array.dtype:
                    converted.append((member, transfer(array, new_backend, new_dtype)))
        for member, array in converted:
            member._set_array(array)
        return self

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

    def _show(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if not self._modules and len(lines) < 2:
            return f"{type(self).__name__}({''.join(lines)})"
        for name, child in self._modules.items():
            lines += f"({name}): {child!r}".splitlines()
        return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _without(table: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != name}


def _is_plain(value: object) -> bool:
    """Whether the value never changes and `==` on it is a plain comparison."""
    if isinstance(value, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))
