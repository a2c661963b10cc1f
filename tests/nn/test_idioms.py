"""What model files do with a module beyond its documented methods."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import hangsafe as hs
from tests.idioms import as_in_pytorch


def linear(T, value=1.0):
    layer = T.nn.Linear(2, 2)
    for parameter in layer.parameters():
        T.nn.init.constant_(parameter, value)
    return layer


@as_in_pytorch
def test_tables_can_be_written(T):
    net = T.nn.Sequential(OrderedDict(a=linear(T), b=linear(T), c=linear(T)))
    net._modules["a"] = linear(T, 2)
    net._modules.pop("b")
    net.a._parameters["bias"] = T.full((2,), 5.0)
    net.c._buffers["count"] = T.ones(1)
    del net.c._parameters["bias"]
    net.c.bias = T.zeros(2)
    net._modules = OrderedDict(reversed(net._modules.items()))
    return net(T.ones(2)), hasattr(net, "b"), net.state_dict(), net.c._buffers["count"], list(T.nn.ReLU()._modules)


@as_in_pytorch
def test_private_names_are_the_models_own(T):
    net = T.nn.Sequential(linear(T))
    for name in "_hooks _pre_hooks _settings _state _walk _members _items _name _check _declare _show".split():
        setattr(net, name, [1])
    net.append(linear(T))
    return net(T.ones(2)), net.state_dict(), len(net), net[1].bias


@as_in_pytorch
def test_overrides_in_a_submodule_are_called(T):
    calls = []

    class Own(T.nn.Linear):
        _version = 3

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "old"] = destination.pop(prefix + "bias")

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state[prefix + "bias"] = state.pop(prefix + "old") * 0 + metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)
            calls.append(self.bias.tolist())

        def state_dict(self, *args, **kwargs):
            calls.append("state_dict")
            return super().state_dict(*args, **kwargs)

        def _apply(self, fn, *args):
            self.table = fn(self.table)
            return super()._apply(fn, *args)

        def train(self, mode=True):
            calls.append(mode)

        def get_extra_state(self):
            return {"note": 1}

        def set_extra_state(self, state):
            calls.append(state)

    net = T.nn.Sequential(Own(2, 2))
    net[0].table = T.ones(1)
    state = net.double().eval().state_dict()
    return net.load_state_dict(state), list(state), calls, net[0].table.dtype == T.float64


@as_in_pytorch
def test_state_dict_hooks(T):
    net, seen = T.nn.Sequential(linear(T)), []
    net[0].register_state_dict_post_hook(lambda module, state, prefix, _: state.update({prefix + "more": T.ones(1)}))
    net[0]._register_load_state_dict_pre_hook(lambda state, prefix, *_: seen.append(state.pop(prefix + "more")))
    net.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    state = net.state_dict()
    del state["0.bias"]
    return net.load_state_dict(state), seen, net.load_state_dict({**state, "0.x.y": 1, "z": 1}, strict=False)


@as_in_pytorch
def test_assigning_a_state_shares_it(T):
    layer, state = linear(T), linear(T, 2).state_dict()
    layer.load_state_dict(state, assign=True)
    state["bias"].zero_()
    return layer.state_dict(), layer.bias.requires_grad


@as_in_pytorch
def test_forward_hooks_with_options(T):
    layer, seen = linear(T), []
    layer.register_forward_hook(
        lambda module, args, kwargs, out: seen.append(list(kwargs)) or out + 1, with_kwargs=True
    )
    layer.register_forward_hook(lambda module, args, out: out * 10, prepend=True)
    layer.register_forward_pre_hook(lambda module, args, kwargs: ((), {"input": args[0] * 2}), with_kwargs=True)
    first = layer(T.ones(2))
    layer._forward_hooks.clear()
    layer._forward_pre_hooks = OrderedDict()
    return first, seen, layer(T.ones(2))


@as_in_pytorch
def test_backward_hooks(T):
    net, seen = T.nn.Sequential(linear(T), linear(T, 2)), []
    for layer in net:
        layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
    net[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    net[1].register_full_backward_pre_hook(lambda module, outputs: (outputs[0] + 1,))
    net(T.ones(2)).sum().backward()
    return seen, [parameter.grad for parameter in net.parameters()]


@as_in_pytorch
def test_containers_of_parameters_and_gaps(T):
    net = T.nn.Module()
    net.steps = T.nn.ModuleList([None, linear(T)]) + T.nn.ModuleList([linear(T)])
    net.rows = T.nn.ParameterList([T.ones(1), T.nn.Parameter(T.zeros(1))])
    net.named = T.nn.ParameterDict({"b": T.ones(1), "a": T.nn.Parameter(T.zeros(1))})
    net.count = T.nn.Buffer(T.ones(1))
    net.set_submodule("steps.1", linear(T, 4))
    found = net.get_parameter("steps.1.bias"), net.get_buffer("count"), net.rows[-1], net.named["a"]
    return net.state_dict(), found, net.steps[0], len(net.steps), len(list(net.steps.children()))


@as_in_pytorch
def test_a_copy_has_its_own_hooks_and_tables(T):
    net = T.nn.Sequential(linear(T))
    net.handle = net.register_forward_hook(lambda module, args, output: output * 2)
    twin = copy.deepcopy(net)
    twin.handle.remove()
    twin._modules["0"] = linear(T, 3)
    return net(T.ones(2)), twin(T.ones(2)), getattr(twin, "0").bias


def test_a_module_is_freed_without_the_collector():
    net = pickle.loads(pickle.dumps(hs.nn.Sequential(linear(hs))))
    net(hs.ones(2)).sum().backward()
    weight = weakref.ref(net[0].weight)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()
