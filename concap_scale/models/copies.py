"""Makes a private copy of a module, and keeps that copy on its own device and away from the caller's tensors.

`copy_module` makes the copy. `Placement` redirects what its `forward` still reaches or names while it runs.
TorchScript runs outside Python, so `move_scripts` edits its graphs instead.
"""

import copy
import io
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from concap_scale.errors import InputError

T = TypeVar("T")
Keywords = Mapping[str, Any] | None

_LARGE_BUFFER = 1 << 22  # elements
LOADING_LOCK = threading.Lock()  # Threads load scripts and exports one at a time.
_RECURRENT = re.compile(r"aten(::|\.)(lstm|gru|rnn_tanh|rnn_relu)\b")
_CONVOLUTION_FLAGS = {9: False, 10: True, 12: False}  # benchmark, deterministic and allow_tf32, by their position


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, the buffers, and the tensors that are kept as plain attributes."""
    found: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, part in module.named_modules():
        attributes = {key: value for key, value in vars(part).items() if isinstance(value, Tensor)}
        found |= {f"{prefix}.{key}".lstrip("."): value for key, value in attributes.items()}
    return found


def parameter_bytes(module: nn.Module) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in named_tensors(module).values())


def storage_address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share, or 0 if it has none."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Tensors inside torch.func transforms, and some subclasses, only wrap another.
        return 0


def find_loose_tensors(module: nn.Module) -> list[Tensor]:
    """Return the tensors that only a list, a hook or a closure holds. `Module.to` does not move them."""
    named = {id(tensor) for tensor in named_tensors(module).values()}
    return [value for value in _reachable(module) if isinstance(value, Tensor) and id(value) not in named]


def is_weight(tensor: Tensor) -> bool:
    """Whether threads may share the tensor. A small buffer may be one that `forward` writes to."""
    return isinstance(tensor, nn.Parameter) or tensor.numel() > _LARGE_BUFFER


class _Copying(TorchFunctionMode):
    """Makes `deepcopy` copy tensors straight to `device`. By itself it would allocate wherever they are."""

    def __init__(self, device: str, sharing: bool) -> None:
        self._device, self._sharing = torch.device(device), sharing

    def __torch_function__(self, func: Callable, _: object, args: Sequence = (), kwargs: Keywords = None) -> Any:
        if func is Tensor.clone and not args[0].is_meta:  # This is how a parameter copies itself.
            return args[0].to(self._device, copy=not self._sharing)
        if func is Tensor.__deepcopy__:
            tensor, shared = args[0], self._sharing and is_weight(args[0])
            # deepcopy refuses tensors with a history, which weight_norm and cached activations leave on a module.
            if shared or tensor.device not in (self._device, torch.device("meta")) or not tensor.is_leaf:
                return tensor.data.to(self._device, copy=not shared)
        return func(*args, **kwargs or {})


def copy_module(module: nn.Module, device: str = "cpu", *, sharing: bool = False) -> nn.Module:
    """Return a deep copy on `device`. Lambdas and hooks that captured parts of `module` refer to the copy's parts.

    With `sharing`, weights that are on that device already keep their storage.
    """
    # TorchScript copies itself in C++, on the device that it is on. Saving it allocates nothing there.
    scripts = [part for part in _reachable(module) if isinstance(part, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {
        id(script): torch.jit.load(io.BytesIO(script.save_to_buffer()), device)
        for script in scripts
        if not all(weight.is_cpu for weight in script.parameters())
    }
    # deepcopy never copies a function, so each closure is given a twin, whose cells are filled afterwards.
    closures = [value for value in _reachable(module) if isinstance(value, FunctionType) and _held_by(value)]
    cells = {id(cell): CellType() for function in closures for cell in function.__closure__ or ()}
    for function in closures:
        closure = tuple(cells[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    try:
        # With gradients, the copy of a TorchScript layer's weights would keep a link to the original.
        with torch.no_grad(), _Copying(device, sharing):
            copied = copy.deepcopy(module, memo)
            for function in closures:
                _fill_twin(memo[id(function)], function, memo)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}), and each worker needs its own. "
            "Give a function that builds it instead."
        ) from error
    return copied


def _held_by(value: object) -> list[object]:
    """Return what a module, a container or a function holds directly."""
    if isinstance(value, FunctionType):
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # A cell is empty until its variable is assigned.
                held.append(cell.cell_contents)
        return held
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, nn.Module | dict):
        return list((value if isinstance(value, dict) else vars(value)).values())
    return list(value) if isinstance(value, list | tuple) else []


def _reachable(root: object) -> Iterator[object]:
    """Yield `root`, and once each everything that it holds at any depth."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            pending += _held_by(value)
            yield value


def _fill_twin(twin: FunctionType, function: FunctionType, memo: dict[int, Any]) -> None:
    """Give `twin` copies of the modules and tensors that `function` captured. Anything else stays shared."""

    def own(value: T) -> T:
        of_model = id(value) in memo or any(isinstance(held, nn.Module | Tensor) for held in _reachable(value))
        return copy.deepcopy(value, memo) if of_model else value

    vars(twin).update({key: memo.get(id(value), value) for key, value in vars(function).items()})
    twin.__defaults__ = tuple(map(own, function.__defaults__ or ())) or None
    twin.__kwdefaults__ = {key: own(value) for key, value in (function.__kwdefaults__ or {}).items()} or None
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):
            new.cell_contents = own(old.cell_contents)


class Originals:
    """Remembers the caller's tensors, which a copy may still reach by a global name. It is empty once pickled.

    `reweighted` is the copy, if that has been given other weights.
    """

    def __init__(self, module: nn.Module | None = None, reweighted: nn.Module | None = None) -> None:
        tensors = {} if module is None else named_tensors(module)
        self._tensors = weakref.WeakValueDictionary(tensors)
        given = {} if reweighted is None else named_tensors(reweighted)
        self._replaced = {name for name in tensors.keys() & given.keys() if differ(tensors[name], given[name])}

    def __reduce__(self) -> tuple[type["Originals"], tuple[()]]:
        return Originals, ()

    def stand_in(self, copied: nn.Module) -> Callable[[Tensor], Tensor]:
        """Return a function that swaps a tensor of the caller's for that of `copied`.

        It refuses a tensor that the given weights replace, since the copy would then run on the old ones.
        """
        alive = dict(self._tensors)
        own = {id(alive[name]): tensor for name, tensor in named_tensors(copied).items() if name in alive}
        replaced = {storage_address(alive[name]): name for name in self._replaced & alive.keys()}
        replaced.pop(0, None)  # Tensors that have no storage share nothing.

        def stand_in(tensor: Tensor) -> Tensor:
            if replaced and storage_address(tensor) in replaced:
                raise InputError(
                    f"A copy of the model still uses the original's {replaced[storage_address(tensor)]}, through a "
                    "global variable or another reference that cannot be copied, so it would ignore the given weights. "
                    "Have `forward` reach its layers through `self`, or give a function that builds it anew."
                )
            return own.get(id(tensor), tensor) if alive else tensor  # Holding `alive` keeps those ids in use.

        return stand_in


def differ(a: Tensor, b: Tensor) -> bool:
    """Whether `a` has other values than `b`, in the precision of `b`. NaNs count as equal."""
    if nn.parameter.is_lazy(a) or a.is_meta or b.is_meta or a.shape != b.shape:
        return True
    a, b = a.detach().to(b).to_dense(), b.detach().to_dense()
    return not torch.equal(a, b) and bool(((a != b) & ~(a.isnan() & b.isnan())).any())


class DefaultDevice(TorchFunctionMode):
    """Acts like `with torch.device(...)`, but lets a factory call `torch.set_default_device` inside it."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def __torch_function__(self, func: Callable[..., T], _: object, args: Sequence = (), kwargs: Keywords = None) -> T:
        with self._device:
            return func(*args, **kwargs or {})


class Placement(TorchFunctionMode):
    """While it is active, any accelerator that an operation names, or has a tensor on, means `device`.

    The CPU stays the CPU. With `by_default`, a tensor for which no device is named is made on `device` too.
    `stand_in` gives the tensor to use in the place of one that belongs to the caller's model.
    """

    def __init__(self, device: str, by_default: bool, stand_in: Callable[[Tensor], Tensor]) -> None:
        self.device, self._stand_in = torch.device(device), stand_in
        self._device = torch.empty(0, device=device).device  # This one has its index, as that of a tensor has.
        self._default = self._device if by_default else nullcontext()

    def __torch_function__(self, func: Callable, _: object, args: Sequence = (), kwargs: Keywords = None) -> Any:
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], self._device), None
        args = [self._moved(value) for value in args]
        named = {key: self._moved(value) for key, value in (kwargs or {}).items()}
        if named.get("device") is not None:
            named["device"] = self._meant_by(named["device"])
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args[1] = self._meant_by(args[1])
        if func is functional.embedding or func is functional.embedding_bag:
            _require_tokens(*args[:2])
        if func is functional.batch_norm and named.get("training") and args[1] is not None:
            raise InputError(
                "The model runs a BatchNorm in training mode, so samples interact and its statistics would change. "
                "Make that layer an attribute of the model, so that `eval()` reaches it."
            )
        with self._default:
            return func(*args, **named)

    def _meant_by(self, device: str | int | torch.device) -> torch.device:
        is_accelerator = isinstance(device, int) or torch.device(device).type not in ("cpu", "meta")
        return self._device if is_accelerator else torch.device(device)

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        if not isinstance(value, Tensor):
            return value
        tensor = self._stand_in(value)
        return tensor if tensor.is_cpu or tensor.is_meta or tensor.device == self._device else tensor.to(self._device)


def _require_tokens(ids: Tensor, table: Tensor) -> None:
    """Raise for a bad id before a GPU sees it. A failed assertion in a kernel makes that GPU unusable."""
    if not ids.is_cpu and ((ids < 0) | (ids >= len(table))).any():
        raise IndexError(f"index out of range for an embedding of {len(table)} rows")


def is_recurrent(module: nn.Module) -> bool:
    """Whether the module runs an RNN. A scripted or exported one shows only as an operation in a graph."""
    operations: list[str] = []
    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            return True
        if isinstance(part, torch.jit.ScriptModule):
            operations += [node.kind() for graph in _graphs(part) for node in _nodes(graph)]
        elif isinstance(part, torch.fx.GraphModule):
            operations += [str(node.target) for node in part.graph.nodes]
    return any(map(_RECURRENT.match, operations))


def move_scripts(module: nn.Module, device: str) -> nn.Module:
    """Replace each TorchScript module in `module` by one that runs on `device`, in full precision.

    A trace records the device of the machine that made it, and that machine's cuDNN flags, which outrank the global
    ones.
    """
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in list(module._modules.items()):
            module._modules[name] = None if child is None else move_scripts(child, device)
        return module
    if next(_find_baked_inputs(module, device), None) is None:
        return module
    # Copies of a script share its graphs, also with the caller's. One that is loaded anew has its own.
    with LOADING_LOCK:
        module = torch.jit.load(io.BytesIO(module.save_to_buffer()))
    for graph, node, position, value in list(_find_baked_inputs(module, device)):
        constant = graph.insertConstant(value)
        constant.node().moveBefore(node)
        node.replaceInput(position, constant)
    return module


def _find_baked_inputs(module: nn.Module, device: str) -> Iterator[tuple[Any, Any, int, Any]]:
    """Yield each constant input that must change, as its graph, its node, its position and its new value."""
    for graph in (graph for part in module.modules() for graph in _graphs(part)):
        for node in _nodes(graph):
            flags = _CONVOLUTION_FLAGS if node.kind() == "aten::_convolution" else {}
            for position, given in enumerate(node.inputs()):
                if given.node().kind() != "prim::Constant":
                    continue
                is_device = given.type().kind() == "DeviceObjType" and not _makes_lengths(node)
                wanted = torch.device(device) if is_device else flags.get(position)
                if wanted is not None and given.toIValue() != wanted:
                    yield graph, node, position, wanted


def _makes_lengths(node: Any) -> bool:
    """Whether the node makes the lengths of packed sequences, which must stay on the CPU wherever the model runs."""
    uses = [use for output in node.outputs() for use in output.uses()]
    return any(
        (use.user.kind() == "aten::_pack_padded_sequence" and use.offset == 1)
        or (use.user.kind() in ("aten::to", "aten::sort") and _makes_lengths(use.user))
        for use in uses
    )


def _graphs(script: Any) -> list[Any]:
    return [script._c._get_method(name).graph for name in script._c._method_names()]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
