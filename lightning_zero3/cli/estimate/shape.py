"""A transformer, as far as memory and time depend on it. Pure."""

from bisect import bisect_left
from dataclasses import dataclass, replace

# The proportions of Llama 2, for a model of which only the size is known.
_HIDDEN_PER_LAYER, _MLP_RATIO, _VOCABULARY = 128, 2.6875, 32_000


@dataclass(frozen=True)
class Shape:
    numels: tuple[int, ...]  # Of each parameter, in the module's order.
    layers: int
    hidden: int
    query_width: int  # Of all heads together.
    key_width: int
    mlp_width: int  # Of the experts that one token passes through, if there are any.
    logits: int  # For each token.
    gated: bool = True
    rms_norm: bool = True
    more_normed_width: int = 0  # What a layer normalises beyond the inputs of its attention and its MLP.
    activation_copies: int = 2  # Tensors of `mlp_width` that the nonlinearity keeps for backward, its result included.
    longest_sequence: int | None = None
    linear_numel: int = 0  # Of the linear layers but the head: what is quantized, and what Muon updates.
    base: str | None = None  # How its files are quantized,
    base_bytes: float = 0.0  # and the bytes of such a weight.
    assumptions: tuple[str, ...] = ()

    @property
    def numel(self) -> int:
        return sum(self.numels)

    @property
    def layer_matrices(self) -> list[int]:
        """The number of elements in each of a layer's weight matrices."""
        widths = [self.query_width, self.key_width] * 2 + [self.mlp_width] * (2 + self.gated)
        return [self.hidden * width for width in widths]

    @property
    def result_widths(self) -> list[int]:
        """What each of those matrices gives for a token."""
        return [self.query_width, *[self.key_width, self.hidden] * 2, *[self.mlp_width] * (1 + self.gated)]


def shape_of_count(numel: int) -> Shape:
    """A Llama of exactly that many parameters."""
    layers = 1 + bisect_left(
        range(1, 10_000), numel, key=lambda n: _llama(n, (2 * n + 1) * _HIDDEN_PER_LAYER // 2).numel
    )
    shape = _llama(layers, bisect_left(range(1 << 20), numel + 1, key=lambda width: _llama(layers, width).numel) - 1)
    return replace(
        shape,
        numels=(shape.numels[0] + numel - shape.numel, *shape.numels[1:]),
        assumptions=(
            f"The model is taken to be a Llama of depth {layers} and width {shape.hidden:,}, with a vocabulary of "
            f"{_VOCABULARY:,}. A name or a folder gives the true shape.",
        ),
    )


def _llama(layers: int, hidden: int) -> Shape:
    shape = Shape((), layers, hidden, hidden, hidden, round(hidden * _MLP_RATIO), _VOCABULARY)
    table = _VOCABULARY * hidden
    numels = table, *[*shape.layer_matrices, hidden, hidden] * layers, hidden, table
    return replace(shape, numels=numels, linear_numel=layers * sum(shape.layer_matrices))
