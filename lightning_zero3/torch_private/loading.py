"""Private torch APIs that predict what `load_state_dict` will do, and one of `torch.distributed.checkpoint`."""

from torch import Tensor, nn
from torch.optim import Optimizer


def own_state(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the entries that `load_state_dict` expects for the module itself. Extra state, of any type, is None."""
    buffers = {name: value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set}
    state: dict[str, Tensor | None] = {
        name: value for name, value in (module._parameters | buffers).items() if value is not None
    }
    if type(module).set_extra_state is not nn.Module.set_extra_state:
        state["_extra_state"] = None
    return state


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return all child modules, including the repeated and None ones that `named_children` leaves out."""
    return module._modules


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether it may rename, reshape or drop the entries under it. Batch norm only supplies its counter."""
    stock = nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict
    loader = getattr(module._load_from_state_dict, "__func__", None)
    return bool(module._load_state_dict_pre_hooks) or loader not in stock


def may_forgive_keys(module: nn.Module) -> bool:
    """Whether it has a hook that is handed the missing and unexpected keys of the whole model."""
    return bool(module._load_state_dict_post_hooks)


def edits_loaded_state(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def dcp_location(file: str, offset: int, length: int) -> object:
    """Return the record by which the `.metadata` of `torch.distributed.checkpoint` locates an item."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
