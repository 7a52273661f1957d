"""Sends saved tensors to the host, the earliest first, and fetches them back ahead of backward.

The user's own hooks come first: where theirs or those of activation checkpointing are active, ours see nothing.
"""

import math
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.activations.pool import HostPool
from lightning_zero3.activations.saved import Block, Saved, Whereabouts, can_be_freed
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.torch_private import compiler, saved_tensors

_WINDOW_BYTES = 256 << 20  # On their way out, or fetched ahead: 6 ms of copying at 40 GB/s, as for weights.
_WINDOW_BLOCKS, _WINDOWS_PER_DEVICE = 32, 64
_LEAST_SLAB_BYTES = 64 << 10
_BOOKKEEPING = "zero3_", "_is_param", "_is_hf_initialized", "_dynamo", "_has_dynamo"


def attributes_lost_by(tensor: Tensor) -> list[str]:
    """Return the Python attributes of the program's that a tensor does not have when it comes back through hooks."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "zero3_source")  # It rebuilds its own.
    return [] if is_wrapper else [name for name in vars(tensor) if not name.startswith(_BOOKKEEPING)]


@compiler.never_compiled
class ActivationOffload:
    def __init__(self, store: ShardStore, chunk_bytes: int, always: bool) -> None:
        """Unless `always`, it does nothing until a planner sets `wanted_bytes` and calls `watch`."""
        self._store, self._always = store, always
        self._pool = HostPool(store.allocator, max(chunk_bytes, _LEAST_SLAB_BYTES))
        self._window_bytes = _WINDOW_BYTES if store.device.type == "cuda" else 0
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()  # By storage.
        self._order: list[weakref.ref[Block]] = []
        self._waiting: deque[weakref.ref[Block]] = deque()  # On the device, the earliest first.
        self._leaving: deque[Block] = deque()
        self._hooks: ExitStack | None = None  # Of a pass that may have them.
        self._stream: object = None
        self._is_saving = self._is_watching = self._is_moving = self._host_is_full = False
        self.wanted_bytes: float = 0  # To have on the host.
        self.host_bytes = 0
        self.rescue: Callable[[], bool] = lambda: False  # Frees device memory, and says whether it did.
        store.release_activations = self.release

    @property
    def is_in_use(self) -> bool:
        return not self._pool.is_empty

    def fit_window(self, device_bytes: int) -> None:
        """Keep what is in transit within the slack that a planner leaves on a device of this size."""
        self._window_bytes = min(_WINDOW_BYTES, device_bytes // _WINDOWS_PER_DEVICE)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around a forward pass. No hook is installed until `watch`."""
        if self._is_saving:  # An outer pass is in charge.
            yield
            return
        self.wanted_bytes, self._is_watching, self._host_is_full = math.inf if self._always else 0, False, False
        self._order, self._stream, self._is_saving = [], self._store.streams.current(), True
        self._waiting = deque(reference for reference in self._waiting if reference() is not None)
        try:
            with ExitStack() as hooks:
                self._hooks = hooks if torch.is_grad_enabled() and saved_tensors.are_free() else None
                if self._always and torch.is_grad_enabled() and not self.watch():
                    warnings.warn(
                        '`offload_activations="cpu"` has no effect while saved-tensor hooks of your own are active '
                        "around the whole step.",
                        stacklevel=1,
                    )
                yield
        finally:
            self._hooks, self._is_saving = None, False
            self._finish_leaving(0)

    def watch(self) -> bool:
        """Take charge of what the present forward pass saves from now on. Say whether the latest pass is watched."""
        if not self._is_watching and self._hooks is not None and saved_tensors.can_be_hooked():
            self._hooks.enter_context(saved_tensors.hooking_outermost(self._pack, self._unpack))
            self._is_watching = True
        return self._is_watching

    def send(self) -> None:
        """Start to send what may leave, until `wanted_bytes` are on the host or on their way."""
        if self._is_moving or self.wanted_bytes <= 0 or not self._is_on_own_stream():
            return
        with self._moving():
            self._finish_leaving(self._window_bytes)
            shared, missing_bytes = [], self.wanted_bytes - self.host_bytes - self._leaving_bytes
            while self._waiting and missing_bytes > 0 and not self._host_is_full:
                block = self._waiting.popleft()()
                if block is None or block.whereabouts is not Whereabouts.ON_DEVICE:
                    continue
                if block.may_leave and (pieces := self._take(block.nbytes)):
                    block.start_leaving(pieces)
                    self._leaving.append(block)
                    missing_bytes -= block.nbytes
                else:
                    shared.append(weakref.ref(block))
            self._waiting.extendleft(reversed(shared))

    def evict(self, nbytes: int) -> bool:
        """Free that much more of the device now, as far as possible. Say whether any was freed."""
        if self._is_moving or not self._is_watching:
            return False
        before = self.host_bytes
        self.wanted_bytes = max(self.wanted_bytes, before + nbytes)
        self.send()
        self._finish_leaving(0)
        if self.host_bytes == before:
            for block in [block for block in self._blocks.values() if block.whereabouts is Whereabouts.PREFETCHED]:
                self._free(block)
        return self.host_bytes > before

    def release(self) -> None:
        """Give back the host memory that holds nothing now."""
        if self.is_in_use:
            self._store.streams.drain("the activations' memory is freed")
            self._pool.release()

    def _pack(self, tensor: Tensor) -> Saved:
        is_leaf = type(tensor) is Tensor and tensor.requires_grad and not torch_private.is_in_a_graph(tensor)
        if (is_leaf or vars(tensor)) and (inputs := saved_tensors.inputs_of_saving_function()) is not None:
            is_own_leaf = is_leaf and not any(tensor is each for each in inputs)  # Of a graph that backward will run.
            if names := attributes_lost_by(tensor) + ["grad"] * is_own_leaf:
                warnings.warn(
                    f"A custom `autograd.Function` has saved a tensor with the attributes {names}, which "
                    "`ctx.saved_tensors` lacks while activations are offloaded. If backward reads them, use "
                    '`offload_activations="none"`.',
                    stacklevel=1,
                )
        saved = Saved(tensor, self._block_of(tensor), self._order)
        self.send()
        return saved

    def _unpack(self, saved: Saved) -> Tensor:
        tensor = saved.checked()
        if (block := saved.block) is not None:
            self._fetch(block)
            self._finish_leaving(0)
            with suppress(torch.OutOfMemoryError), self._moving():
                self._prefetch_before(saved)
            block.finish_returning()
        return tensor

    def _block_of(self, tensor: Tensor) -> Block | None:
        """None for a tensor that stays where it is, as a sharded one does."""
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_plain and tensor.device == self._store.device and torch_private.has_storage(tensor)):
            return None
        storage = tensor.untyped_storage()
        if not can_be_freed(storage) or not self._is_on_own_stream():
            return None
        if (block := self._blocks.get(id(storage))) is None:
            block = self._blocks[id(storage)] = Block(storage, self._store.streams)
            self._waiting.append(weakref.ref(block))
        return block

    def _fetch(self, block: Block) -> None:
        while True:
            try:
                with self._moving():
                    return block.start_returning()
            except torch.OutOfMemoryError:
                if not self.rescue():
                    raise

    def _prefetch_before(self, saved: Saved) -> None:
        ahead_bytes = 0
        for reference in reversed(saved.order[max(saved.position - _WINDOW_BLOCKS, 0) : saved.position]):
            if (block := reference()) is not None and block is not saved.block:
                block.prefetch()
                if (ahead_bytes := ahead_bytes + block.nbytes) > self._window_bytes:
                    return

    @property
    def _leaving_bytes(self) -> int:
        return sum(block.nbytes for block in self._leaving)

    def _finish_leaving(self, most_bytes: int) -> None:
        """Compute waits for the older copies, which is what keeps it from running ahead of the link."""
        excess_bytes = self._leaving_bytes - most_bytes
        while self._leaving and excess_bytes > 0:
            excess_bytes -= (block := self._leaving.popleft()).nbytes
            if block.whereabouts is Whereabouts.LEAVING:
                self._free(block)

    def _free(self, block: Block) -> None:
        block.finish_leaving(partial(self._count, -block.nbytes))
        self._count(block.nbytes)

    def _count(self, nbytes: int) -> None:
        self.host_bytes += nbytes

    def _take(self, nbytes: int) -> list[Tensor] | None:
        if (pieces := self._pool.take(nbytes)) is None:
            self._host_is_full = True
            warnings.warn(
                "The host has no room for more activations, so the rest stay on the device. Allow more `host_memory`, "
                "or use activation checkpointing.",
                stacklevel=1,
            )
        return pieces

    def _is_on_own_stream(self) -> bool:
        return self._store.streams.current() == self._stream and not torch_private.is_recording()

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """Our own operators must not set the planner off, which would come back here."""
        self._is_moving = True
        try:
            with self._store.steady, torch_private.profiler_range("zero3::move activations"):
                yield
        finally:
            self._is_moving = False
