"""Finds a model's state dict among all that a checkpoint holds, and loads it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from concap_scale.errors import InputError
from concap_scale.models.copies import differ, storage_address
from concap_scale.models.failures import list_some, report_unused
from concap_scale.models.hub import restore_own_names
from concap_scale.remarks import refuse

# Scripts save their main weights under these keys. Of several networks, the first is measured if that is accepted.
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights")
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module")
# Tensors with such names are saved in a state dict without being part of the network, unless they are layers.
_OF_TRAINING = re.compile(r"[^.]*(loss|criterion|metric|n_averaged)", re.IGNORECASE)
_OPTIMISER = re.compile(r"(^|\.)(optim(i[sz]ers?)?(_|\.|$)|state\.\d+($|\.))", re.IGNORECASE)
_OF_A_STATE_DICT = re.compile(r"(.*\.)?(weight|bias)|\d+")
_LOGGED = re.compile(r"logit|pred|prob|score|confusion|history", re.IGNORECASE)
_UNUSED_ADVICE = "Build the model with them, or say that this part alone is meant with FILE:KEY."

State = dict[str, Tensor]  # A module's extra state may be of any other type.
# This lists each mapping of tensors in a checkpoint, with the keys that lead to it.
Nested = list[tuple[tuple[str, ...], State]]


@dataclass(frozen=True)
class _Candidate:
    """The tensors under one key of a checkpoint and one prefix of their names, such as `state_dict` and `model.`."""

    path: tuple[str, ...]
    prefix: str
    inside: State  # by the model's own names
    outside: State
    fit: int  # how many of the model's parameters it has, in their shapes

    @property
    def name(self) -> str:
        return ".".join([*self.path, self.prefix]).strip(".")

    @property
    def rank(self) -> tuple[list[int], ...]:
        """Return a key for sorting, which puts the conventional names first."""
        parts = (self.path, self.prefix.split(".")[:-1])
        return tuple([_NESTS.index(key) if key in _NESTS else len(_NESTS) for key in keys] for keys in parts)


def load_weights(module: nn.Module, saved: object, name: object, key: str | None = None) -> None:
    """Set every weight of `module` from `saved`, or refuse. `key` picks one of several state dicts."""
    give_storage(module, module.state_dict().keys())
    expected = module.state_dict(keep_vars=True)
    if not isinstance(saved, Mapping | nn.Module):
        raise InputError(f"{name} holds a {type(saved).__name__}. Expected a state dict.")
    nested = list(_find_state_dicts(saved, ()))
    chosen, networks = _choose_state_dict(nested, expected, name, key)
    state = restore_own_names(module, chosen.inside)
    # Extra names may be old ones that the module's hooks translate, but only if it lacks some of its own.
    is_complete = state is chosen.inside and expected.keys() <= state.keys()
    # Safetensors stores a tied weight under only one of its names.
    tied = {id(expected[key]): value for key, value in state.items() if key in expected}
    state |= {key: tied[id(value)] for key, value in expected.items() if key not in state and id(value) in tied}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        lines = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
        raise InputError(
            f"The weights in {name} do not fit the model: {lines[0]} Have the factory build the network "
            "with the sizes that it was trained with; --model-arg passes them to it."
        ) from error
    added = [key for key in unexpected if not _OF_TRAINING.match(key)]
    if missing or added:
        faults = [f"{verb} {list_some(keys)}" for verb, keys in (("lack", missing), ("add", added)) if keys]
        advice = "Have the factory build the network that they were saved from."
        if re.search(r"-\d+-of-\d+\.", str(name)):
            advice = "The file is one shard of several. Give --weights the .index.json file beside it."
        raise InputError(f"The weights in {name} do not fit the model: they {' and '.join(faults)}. {advice}")
    _require_ties(expected, state, name)
    unused = state.keys() - expected.keys() if is_complete else unexpected
    used = {id(value) for key, value in chosen.inside.items() if key not in unused}
    layers = [key for key in unexpected if _is_of_a_layer(key, state[key])]
    if key is None:
        layers += _find_other_layers(nested, networks, expected)
    _report_other_tensors(nested, chosen.path, used, list(dict.fromkeys(layers)))


def report_tensors_beside_model(entries: Mapping[str, object], key: str | None) -> None:
    """Name the tensors beside the whole model that a checkpoint holds under `key`, or else under "model"."""
    nested = list(_find_state_dicts(entries, ()))
    own = next((state for path, state in nested if path == (key or "model",)), {})
    layers = (
        _find_other_layers(nested, _choose_state_dict(nested, own, "The file", None)[1], own)
        if own and key is None
        else []
    )
    _report_other_tensors(nested, (key or "model",), set(map(id, own.values())), layers)


def _find_other_layers(nested: Nested, networks: list[_Candidate], expected: State) -> list[str]:
    """Name the saved layers that belong to none of the `networks` that fit the model, and to no optimiser."""
    known = {
        id(value) for one in networks for key, value in one.inside.items() if key in expected or one is networks[0]
    }
    widths = [len(value) for value in expected.values() if isinstance(value, Tensor) and value.ndim > 1][-1:]
    layers = []
    for path, state in _drop_optimisers(nested):
        is_state_dict = any(map(_OF_A_STATE_DICT.fullmatch, state))
        for key, value in state.items():
            if id(value) in known or not _is_of_a_layer(key, value):
                continue
            # A loose matrix may be a score or a sample. It is a head if it would take the model's outputs.
            fits_on_top = value.shape[-1] in widths and len(value) != value.shape[-1] and not _LOGGED.search(key)
            if is_state_dict or fits_on_top or "weight" in key or isinstance(value, nn.Parameter):
                layers.append(".".join([*path, key]))
    return layers


def _drop_optimisers(nested: Nested) -> Nested:
    """Leave out the optimisers, whose state has a tensor for each weight under its number."""
    return [(path, state) for path, state in nested if not _OPTIMISER.search(".".join(path))]


def _is_of_a_layer(key: str, value: object) -> bool:
    """Whether this is a bias or a matrix. Counters, scores and a loss's class weights are neither."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.ndim:
        return False
    return key.endswith("bias") or sum(n > 1 for n in value.shape) > 1 or (key.endswith("weight") and value.ndim > 1)


def _report_other_tensors(nested: Nested, chosen: tuple[str, ...], used: set[int], layers: list[str]) -> None:
    """Name every tensor that is not `used`. Many that belong together, as an optimiser's do, get one name."""
    groups = defaultdict(list)
    for path, state in nested:
        for key, value in state.items():
            if isinstance(value, Tensor) and id(value) not in used:
                group = (*path, key.partition(".")[0]) if path in (chosen, ()) else path[:1]
                groups[".".join(group)].append(".".join([*path, key]))
    listed = [
        list_some(names) if len(names) < 4 else f"{len(names):,} under {group}" for group, names in groups.items()
    ]
    report_unused(listed, layers, _UNUSED_ADVICE, sum(map(len, groups.values())))


def give_storage(module: nn.Module, names: Collection[str]) -> None:
    """Replace the named tensors that are on the meta device by zeros on the CPU. Tied tensors stay tied."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    made: dict[int, Tensor] = {}
    for name, tensor in tensors:
        if tensor.is_meta and (name in names or id(tensor) in made):
            if id(tensor) not in made:
                zeros = torch.zeros_like(tensor, device="cpu")
                made[id(tensor)] = nn.Parameter(zeros, False) if isinstance(tensor, nn.Parameter) else zeros
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, made[id(tensor)])


def _choose_state_dict(
    nested: Nested, expected: State, name: object, key: str | None
) -> tuple[_Candidate, list[_Candidate]]:
    """Return the state dict to load, and all those that fit the model as well, with that one first."""
    found = [one for path, state in _drop_optimisers(nested) for one in _find_candidates(path, state, expected)]
    if not found:
        raise InputError(f"{name} holds no tensors of a model. Save `model.state_dict()` in it.")
    fitting = _keep_best(found)
    named = found if key is None else [one for one in found if f".{key}." in f".{one.name}."]
    if not named:
        keys = [one.name for one in fitting if one.name]
        advice = f"Give one of {list_some(keys)} after the colon." if keys else "Leave out the colon and the key."
        raise InputError(f"{name} has no state dict under {key!r}. {advice}")
    chosen, *others = _keep_best([one for one in named if one.name == key and one.fit] or named)
    rivals = [one.name for one in others if _states_differ(one.inside, chosen.inside)]
    if chosen.fit and rivals:
        refuse(
            "several_state_dicts",
            f"{name} holds several state dicts that fit the model, and they differ: {chosen.name or 'the outermost'}, "
            f"{list_some(rivals)}. Choose one with FILE:KEY, such as FILE:{rivals[0]}, or else it is the first.",
        )
    siblings = tuple(one.prefix for one in fitting if one.path == chosen.path and one.prefix)
    unused = [k for k, value in chosen.outside.items() if not k.startswith(siblings) and _may_be_a_layer(k, value)]
    if unused and key is None:
        raise InputError(
            f"The weights in {name} fit the model under {chosen.name}, but add {list_some(unused)} beside it. Have the "
            f"factory build the whole network, or measure that part alone with --weights FILE:{chosen.name}."
        )
    own = {k: v for k, v in chosen.inside.items() if k in expected or chosen.prefix or not k.startswith(siblings)}
    chosen = replace(chosen, inside=own)
    return chosen, [chosen, *others]


def _find_state_dicts(saved: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], State]]:
    if isinstance(saved, nn.Module):
        saved = saved.state_dict(keep_vars=True)
    elif isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, Mapping):
        return
    if any(isinstance(value, Tensor) for value in saved.values()):
        yield path, {str(key): value for key, value in saved.items()}
    for key, value in saved.items():
        yield from _find_state_dicts(value, (*path, str(key)))


def _find_candidates(path: tuple[str, ...], state: State, expected: State) -> Iterator[_Candidate]:
    """Yield the state dict as it is, and under each prefix that leads to the model's names, such as `model.`.

    The names that DataParallel, FSDP and torch.compile insert are dropped, at any depth.
    """

    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPERS)

    names = {bare(key): key for key in expected}
    found = {bare(key): value for key, value in state.items()}
    if len(names) < len(expected) or len(found) < len(state):  # The model has a layer that is called `module`.
        names, found = {key: key for key in expected}, state
    ends = ((key, dot.end()) for key in found for dot in re.finditer(r"\.", key))
    prefixes = dict.fromkeys(key[:end] for key, end in ends if key[end:] in names)
    for prefix in ("", *prefixes):
        short = {key.removeprefix(prefix): value for key, value in found.items() if key.startswith(prefix)}
        inside = {names.get(key, key): value for key, value in short.items()}
        outside = {key: value for key, value in found.items() if not key.startswith(prefix)}
        fit = {id(expected[key]) for key, value in inside.items() if _fits(value, expected.get(key))}
        yield _Candidate(path, prefix, inside, outside, len(fit))


def _fits(value: object, wanted: object) -> bool:
    if not isinstance(value, Tensor) or not isinstance(wanted, nn.Parameter):
        return False
    return nn.parameter.is_lazy(wanted) or value.shape == wanted.shape


def _keep_best(candidates: list[_Candidate]) -> list[_Candidate]:
    """Return those that fit best, the most conventional first. If none fits, return one to explain the misfit by."""
    most = max(one.fit for one in candidates)
    if not most:
        return [max(candidates, key=lambda one: sum(isinstance(value, Tensor) for value in one.inside.values()))]
    return sorted((one for one in candidates if one.fit == most), key=lambda one: one.rank)


def _may_be_a_layer(key: str, value: object) -> bool:
    """Whether a tensor may be part of a network. Counters, metrics and a loss's class weights are not."""
    if not isinstance(value, Tensor) or _OF_TRAINING.match(key):
        return False
    return value.ndim > (1 if key.endswith(("weight", "weights")) else 0)


def _states_differ(a: State, b: State) -> bool:
    return any(differ(a[key], b[key]) for key in a.keys() & b.keys() if isinstance(a[key], Tensor))


def _require_ties(expected: State, state: State, name: object) -> None:
    """Refuse unequal saved values for tensors that share their storage, since those keep only the last one loaded."""
    sharing = defaultdict(list)
    for key, tensor in expected.items():
        if key in state and isinstance(tensor, Tensor) and storage_address(tensor):
            sharing[storage_address(tensor)].append(key)
    for keys in sharing.values():
        if len(keys) > 1 and any(differ(state[key], expected[key]) for key in keys):
            raise InputError(
                f"The model ties {list_some(keys)} to one tensor, but {name} holds different values for them. "
                "Have the factory build the network untied, as it was saved."
            )
