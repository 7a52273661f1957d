"""Where each part of a model goes, by the rules and constants of the planner that runs in training. Pure."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lightning_zero3.cli.estimate.activations import Activations, activations_of
from lightning_zero3.cli.estimate.choices import BASES
from lightning_zero3.cli.estimate.hardware import CONTEXT_BYTES, Hardware
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.training import Training
from lightning_zero3.gradients.accumulators import MOST_STAGED_BYTES
from lightning_zero3.optim.routes import MOST_STREAMED_ITEMSIZE
from lightning_zero3.planning.plan import Claim, count_kept
from lightning_zero3.planning.planner import FIRST_SLACK, HEADROOM_SHARE, WINDOW_BYTES
from lightning_zero3.planning.working_memory import MOST_TRANSIT_BYTES
from lightning_zero3.shards.placement import BUFFERS_SHARE, CPU_WORKING_CHUNKS, WORKING_SHARE
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.tiers import Role, Tier
from lightning_zero3.storage.tile_streamer import TileStreamer
from lightning_zero3.tensor.layout import pack

_CHUNK_BYTES = 32 << 20  # The strategy's default.
# Python, torch and CUDA in each rank: on an H100, runs of 1.1B to 13B peaked 1.7 to 1.9 GB above their shards.
GPU_PROCESS_BYTES = 1_750_000_000
CPU_PROCESS_BYTES = 350_000_000  # The same without CUDA: a run of a tiny Llama peaked at 0.35 GB.


@dataclass(frozen=True)
class Memory:
    """The estimated bytes on one GPU, and on one node's host and disk."""

    buffers: dict[Tier, Counter[Role]]
    peaks: dict[Tier, int]
    shortages: dict[Tier, int]  # Empty if the model fits.
    activation_bytes: int  # At their peak, without the logits.
    logit_bytes: int
    cache_bytes: int
    read_bytes: int  # Of all weights, in one pass.
    fetched_bytes: int  # The weights that one pass reads and that are not on its GPU for good.
    trained_numel: int
    offloaded_numel: int  # Those of the trained parameters whose state is not on a GPU.
    streamed_numel: int  # Those of them that a GPU updates all the same.
    offloaded_gradient_share: float
    shares_weights: bool
    offloaded_activation_bytes: int  # Of one rank.

    @property
    def fits(self) -> bool:
        return not self.shortages


class _Chunk(NamedTuple):
    numel: int
    trained: bool
    own: Counter[Role]  # One rank's shards.
    read_bytes: int


def memory_of(shape: Shape, training: Training, hardware: Hardware) -> Memory:
    ranks, disk_bytes = hardware.node_ranks, hardware.disk_bytes
    shares, weight_bytes = _shares_weights(shape, training, hardware), _weight_bytes(shape, training)
    chunks, shared_bytes = _chunks(shape, training, hardware, shares), weight_bytes * shares
    activations = activations_of(shape, training)
    sent_bytes = _offloaded_activation_bytes(shape, chunks, activations, training, hardware)
    activations = activations.without(sent_bytes)
    process_bytes = ranks * (GPU_PROCESS_BYTES if hardware.gpus else CPU_PROCESS_BYTES)
    window_bytes = min(CPU_WORKING_CHUNKS * _CHUNK_BYTES, sum(chunk.read_bytes for chunk in chunks))
    beside_bytes = 0 if hardware.gpus else activations.peak_bytes + window_bytes
    host_limit = hardware.host_bytes - process_bytes - beside_bytes
    if disk_bytes:
        staging_bytes = ranks * Disk.share_of(max(host_limit, 0) // ranks)
        host_limit = min(host_limit, int(host_limit * BUFFERS_SHARE)) - staging_bytes
        beside_bytes += staging_bytes

    host_limit -= ranks * sent_bytes
    below_bytes = (max(host_limit - shared_bytes, 0) + disk_bytes) // ranks
    kept = _count_on_device(chunks, activations, training, hardware, below_bytes)
    on_device, offloaded = _total(chunks[:kept], 1), _total(chunks[kept:], ranks)
    on_disk = _spilled(offloaded, host_limit - shared_bytes, training.offload) if disk_bytes else Counter()
    on_host = offloaded - on_disk + Counter({Role.WEIGHTS: shared_bytes})
    offloaded_numel = sum(chunk.numel for chunk in chunks[kept:] if chunk.trained)
    away = chunks if hardware.ranks > 1 else chunks[kept:]
    fetched_bytes = sum(chunk.read_bytes for chunk in away)
    streamed_numel = 0
    if hardware.ranks == 1:
        streamed_numel, mirror_bytes = _split_from_state(training, offloaded_numel, offloaded, fetched_bytes)
        on_host += Counter({Role.STAGING: min(mirror_bytes, host_limit - on_host.total())})

    # A model is built on the host, or else on disk. With "auto" its first batch leaves weights and gradients there too.
    node_bytes = weight_bytes // hardware.nodes
    built_bytes = process_bytes + (0 if disk_bytes and node_bytes > host_limit else node_bytes)
    everything = _total(chunks, ranks)
    first_bytes = shared_bytes + everything[Role.WEIGHTS] + everything[Role.GRADIENTS]
    held_bytes = max(on_host.total(), min(first_bytes, host_limit) if training.offload == "auto" else 0)

    # On their way to sums on the host, gradients wait in torch's pinned memory, which rounds sizes up and keeps them.
    if hardware.gpus and hardware.ranks == 1 and training.accumulate > 1 and training.offload != "none":
        beside_bytes += min(2 * MOST_STAGED_BYTES, everything[Role.GRADIENTS] // 2, max(host_limit - held_bytes, 0))

    cache_bytes, device_bytes, missing_bytes = _on_each_gpu(chunks, away, on_device, activations, training, hardware)
    shortages = {
        Tier.DEVICE: missing_bytes,
        Tier.HOST: max(on_host.total() - host_limit, built_bytes - hardware.host_bytes),
        Tier.DISK: on_disk.total() - disk_bytes,
    }
    return Memory(
        buffers={
            Tier.DEVICE: on_device,
            Tier.HOST: on_host + Counter({Role.ACTIVATIONS: ranks * sent_bytes}),
            Tier.DISK: on_disk,
        },
        peaks={
            Tier.DEVICE: device_bytes,
            Tier.HOST: max(built_bytes, process_bytes + beside_bytes + held_bytes + ranks * sent_bytes),
            Tier.DISK: on_disk.total(),
        },
        shortages={tier: nbytes for tier, nbytes in shortages.items() if nbytes > 0},
        activation_bytes=activations.peak_bytes - activations.logit_bytes,
        logit_bytes=activations.logit_bytes,
        cache_bytes=cache_bytes,
        read_bytes=sum(chunk.read_bytes for chunk in chunks),
        fetched_bytes=fetched_bytes,
        trained_numel=sum(chunk.numel for chunk in chunks if chunk.trained),
        offloaded_numel=offloaded_numel,
        streamed_numel=streamed_numel,
        offloaded_gradient_share=offloaded[Role.GRADIENTS] / max(everything[Role.GRADIENTS], 1),
        shares_weights=shares,
        offloaded_activation_bytes=sent_bytes,
    )


def packed_bytes(shape: Shape, training: Training) -> float:
    """Return the bytes of one quantized weight."""
    return shape.base_bytes if training.base == shape.base else BASES[training.base or ""]


def _shares_weights(shape: Shape, training: Training, hardware: Hardware) -> bool:
    """A run may find that a gather is faster on one node too, and then needs less of the host."""
    is_on_nccl_across_nodes = hardware.gpus and hardware.nodes > 1
    may_spill = hardware.disk_bytes and training.offload == "auto"
    must_spill = may_spill and _weight_bytes(shape, training) > hardware.host_bytes // 2
    return hardware.ranks > 1 and training.offload in ("auto", "cpu") and not (is_on_nccl_across_nodes or must_spill)


def _costs(shape: Shape, training: Training, trained: bool, ranks: int) -> tuple[dict[Role, float], float]:
    """Return an average parameter's bytes by role, and those of it that a pass reads."""
    costs: dict[Role, float] = dict(training.parameter_bytes(trained, ranks))
    read_bytes, linear_share = float(training.read_dtype(trained).itemsize), shape.linear_numel / shape.numel
    if training.base and not trained:
        costs[Role.WEIGHTS] += linear_share * (packed_bytes(shape, training) - costs[Role.WEIGHTS])
        read_bytes += linear_share * (packed_bytes(shape, training) - read_bytes)
    if training.optimizer == "muon" and trained and training.trainable == 1:  # The rest has AdamW's second moment too.
        costs[Role.STATE] *= 2 - linear_share
    return costs, read_bytes


def _weight_bytes(shape: Shape, training: Training) -> int:
    frozen, trained = (_costs(shape, training, each, 1)[0][Role.WEIGHTS] for each in (False, True))
    return round(shape.numel * (frozen * (1 - training.trainable) + trained * training.trainable))


def _offloaded_activation_bytes(
    shape: Shape, chunks: list[_Chunk], activations: Activations, training: Training, hardware: Hardware
) -> int:
    """As `ActivationPlan.adjust`. The last two layers' are in use or on their way when memory peaks."""
    most = activations.saved_bytes * max(shape.layers - 2, 0) // shape.layers if hardware.gpus else 0
    if training.offload_activations != "auto" or training.offload != "auto" or not most:
        return most * (training.offload_activations == "cpu")
    capacity, window = hardware.gpu_bytes - CONTEXT_BYTES, _window_bytes(chunks, hardware)
    excess = activations.peak_bytes + FIRST_SLACK * capacity - capacity
    headroom = HEADROOM_SHARE * min(activations.peak_bytes, capacity)
    return min(int(excess + window + headroom), most) if excess + window // 4 > 0 else 0


def _chunks(shape: Shape, training: Training, hardware: Hardware, shares_weights: bool) -> list[_Chunk]:
    """Return the model's chunks in the order that the planner keeps them. Each parameter is equally trainable."""
    chunks = []
    for trained, share in ((False, 1 - training.trainable), (True, training.trainable)):
        costs, read_bytes = _costs(shape, training, trained, hardware.ranks)
        if shares_weights:
            del costs[Role.WEIGHTS]
        numels = [round(numel * share) for numel in shape.numels] if share else []
        for members in pack(numels, _CHUNK_BYTES // training.dtype.itemsize):
            numel = sum(numels[index] for index in members)
            own = Counter({role: int(numel * cost) // hardware.ranks for role, cost in costs.items()})
            chunks.append(_Chunk(numel, trained, own, int(numel * read_bytes)))
    if training.accumulate == 1 or hardware.ranks > 1:
        return chunks
    frozen, whole = [c for c in chunks if not c.trained], [c for c in chunks if c.trained]  # As `Mover._split`.
    weights = [_Chunk(0, True, Counter({Role.WEIGHTS: c.read_bytes}), c.read_bytes) for c in whole]
    sums = [_Chunk(0, True, Counter({Role.GRADIENTS: c.own.pop(Role.GRADIENTS)}), 0) for c in whole]
    state = [_Chunk(c.numel, True, c.own - weight.own, 0) for c, weight in zip(whole, weights, strict=True)]
    return [*frozen, *weights, *sums, *state]


def _total(chunks: list[_Chunk], ranks: int) -> Counter[Role]:
    return +Counter({role: ranks * sum(chunk.own[role] for chunk in chunks) for role in Role})


def _room_bytes(activations: Activations, training: Training, hardware: Hardware, with_headroom: bool = True) -> int:
    """Return the device memory that is left for shards and cached weights, as `Planner._room_bytes` does."""
    capacity = hardware.gpu_bytes - CONTEXT_BYTES
    headroom = HEADROOM_SHARE * activations.peak_bytes + FIRST_SLACK * capacity
    room = capacity - activations.peak_bytes - int(headroom) * with_headroom
    return room if training.device_memory is None else min(room, training.device_memory)


def _window_bytes(chunks: list[_Chunk], hardware: Hardware) -> int:
    weights = [chunk.read_bytes for chunk in chunks]
    return min(WINDOW_BYTES + 3 * max(weights), sum(weights), (hardware.gpu_bytes - CONTEXT_BYTES) // 8)


def _count_on_device(
    chunks: list[_Chunk], activations: Activations, training: Training, hardware: Hardware, below_bytes: int
) -> int:
    if not hardware.gpus or training.offload != "auto":
        return len(chunks) if hardware.gpus and training.offload == "none" else 0
    claims = []
    for chunk in chunks:  # As `Mover._claim`.
        cached = chunk.read_bytes if training.accumulate > 1 or not chunk.trained else 0
        claims.append(Claim(chunk.own.total(), cached * (hardware.ranks > 1), cached))
    room = _room_bytes(activations, training, hardware)
    kept = count_kept(claims, room - _window_bytes(chunks, hardware), below_bytes)
    is_split = training.accumulate > 1 and hardware.ranks == 1
    if is_split and all(chunk.trained and chunk.numel for chunk in chunks[kept:]):  # Only state is away: no window.
        kept = count_kept(claims, room, below_bytes)
    # What overflows the host takes the device's headroom, but never the room of the running operator's weight.
    most = _room_bytes(activations, training, hardware, with_headroom=False) - max(c.read_bytes for c in chunks)
    bare = [Claim(claim.nbytes) for claim in claims]
    return min(kept, count_kept(bare, most, sum(claim.nbytes for claim in bare)))


def _split_from_state(training: Training, numel: int, offloaded: Counter[Role], fetched_bytes: int) -> tuple[int, int]:
    """Of the `numel` whose state is offloaded, return how many are streamed, and the bytes of the others' mirrors."""
    weight, total = training.read_dtype(True).itemsize, training.parameter_bytes(True, 1)[Role.GRADIENTS]
    sums, weights = numel - offloaded[Role.GRADIENTS] // total, max(numel - fetched_bytes // weight, 0)  # On the GPU.
    streamed = min(sums, weights) if training.state_itemsize <= MOST_STREAMED_ITEMSIZE else 0
    return streamed, (sums - streamed) * total + (weights - streamed) * weight


def _spilled(offloaded: Counter[Role], host_bytes: int, offload: str) -> Counter[Role]:
    """Return the bytes that overflow to disk. The host fills in allocation order: weights, gradients, then state."""
    spilled: Counter[Role] = Counter()
    for roles in ([Role.WEIGHTS], [Role.GRADIENTS], [Role.MASTERS, Role.STATE]):
        nbytes = sum(offloaded[role] for role in roles)
        staying = 0 if offload == "nvme" and Role.GRADIENTS not in roles else min(nbytes, max(host_bytes, 0))
        spilled += Counter({role: -(-offloaded[role] * (nbytes - staying) // max(nbytes, 1)) for role in roles})
        host_bytes -= staying
    return spilled


def _on_each_gpu(
    chunks: list[_Chunk],
    away: list[_Chunk],
    buffers: Counter[Role],
    activations: Activations,
    training: Training,
    hardware: Hardware,
) -> tuple[int, int, int]:
    """Return one GPU's cache, peak and missing bytes. The chunks that are `away` have to be fetched."""
    if not hardware.gpus:
        return 0, 0, 0
    capacity, limit, held = hardware.gpu_bytes - CONTEXT_BYTES, training.device_memory, buffers.total()
    if training.offload == "auto":  # As `Planner._working_bytes`.
        spare = _room_bytes(activations, training, hardware, with_headroom=False) - held
        least = min(_window_bytes(chunks, hardware), spare // 2)
        working = max(_room_bytes(activations, training, hardware) - held, least, 0)
    else:
        working = int(capacity * WORKING_SHARE) if limit is None else max(min(limit, capacity) - held, 0)

    # As `WorkingMemory.share_out`, but each use takes only what it has data for.
    transit, streamer = min(working // 4, MOST_TRANSIT_BYTES), TileStreamer.share_of(working)
    cache = min(working - transit - streamer, sum(chunk.read_bytes for chunk in away))
    gradient_bytes = sum(chunk.numel for chunk in away if chunk.trained) * training.dtype.itemsize
    transit, streamer = min(transit, gradient_bytes), streamer if gradient_bytes else 0
    running = max((chunk.read_bytes for chunk in away), default=0)
    peak = held + max(cache, running) + streamer + max(activations.peak_bytes, activations.backward_bytes + transit)
    if training.offload == "auto":  # The planner gives up all but the running operator's weight.
        peak = max(min(peak, capacity), held + running + activations.peak_bytes)
    return cache, peak, max(peak - capacity, 0 if limit is None else held - limit)
