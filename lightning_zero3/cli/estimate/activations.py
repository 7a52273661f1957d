"""Estimates activation memory from what each operator of a layer saves for backward. Pure.

The operators are those of transformers' models, uncompiled and with fused attention, which keeps no scores.
"""

from typing import NamedTuple

from lightning_zero3.cli.estimate.choices import LOSS_CHUNK_TOKENS
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.training import Training


class Activations(NamedTuple):
    saved_bytes: int  # When forward ends, the loss aside.
    peak_bytes: int
    backward_bytes: int  # What is still held while backward produces the gradients.
    logit_bytes: int = 0  # Their part of the peak, with what the loss makes of them. Nothing if the peak is in a layer.

    def without(self, offloaded_bytes: int) -> "Activations":
        """Return what is on the device if that much of what forward saves is not."""
        working_bytes = min(self.backward_bytes, self.peak_bytes - self.saved_bytes)
        return self._replace(
            saved_bytes=self.saved_bytes - offloaded_bytes,
            peak_bytes=self.peak_bytes - offloaded_bytes,
            backward_bytes=max(self.backward_bytes - offloaded_bytes, working_bytes),
        )


def activations_of(shape: Shape, training: Training) -> Activations:
    tokens, layer = training.tokens, training.tokens * layer_bytes(shape, training)
    if training.checkpointing:
        saved, recomputed = shape.layers * tokens * shape.hidden * training.dtype.itemsize, layer
    else:
        saved, recomputed = shape.layers * layer, 0
    gradients = 2 * tokens * shape.mlp_width * training.compute_dtype.itemsize  # Into and out of one operator.
    in_a_layer = recomputed + gradients + max(shape.numels) * training.dtype.itemsize
    logits = min(tokens, LOSS_CHUNK_TOKENS if training.chunked_loss else tokens) * loss_bytes(shape, training)
    at_the_loss = logits + tokens * _norm_bytes(shape, training, readers=1)
    if training.chunked_loss and training.trainable == 1:  # The head's gradient from this chunk, and the sum so far.
        at_the_loss += 2 * shape.logits * shape.hidden * training.dtype.itemsize
    return Activations(
        saved_bytes=saved,
        peak_bytes=saved + max(at_the_loss, in_a_layer),
        backward_bytes=saved * training.checkpointing + in_a_layer,
        logit_bytes=logits * (at_the_loss >= in_a_layer),
    )


def layer_bytes(shape: Shape, training: Training) -> int:
    """Return the bytes that one layer saves for backward, per token."""
    attention = 2 * (shape.query_width + shape.key_width)  # Queries, keys, values and the result.
    mlp = (shape.activation_copies + 2 * shape.gated) * shape.mlp_width  # A gate adds its factor and the product.
    norms = _norm_bytes(shape, training, readers=3) + _norm_bytes(shape, training, readers=1 + shape.gated)
    norms += shape.more_normed_width * _unscaled_bytes(shape, training)
    return (attention + mlp) * training.compute_dtype.itemsize + norms


def loss_bytes(shape: Shape, training: Training) -> int:
    """Return the loss's bytes per token: log-probabilities, their gradient and the logits', in at least fp32."""
    return 3 * shape.logits * max(training.dtype.itemsize, 4)


def _norm_bytes(shape: Shape, training: Training, readers: int) -> int:
    """Return a norm's saved bytes per token, with its output. Under autocast each of the `readers` casts a copy."""
    copies = 1 if training.compute_dtype == training.dtype else readers
    return shape.hidden * (_unscaled_bytes(shape, training) + copies * training.compute_dtype.itemsize)


def _unscaled_bytes(shape: Shape, training: Training) -> int:
    """Return a norm's saved bytes per element: LayerNorm's input, or RMSNorm's fp32 input and unweighted output."""
    return training.dtype.itemsize + max(training.dtype.itemsize, 4) * shape.rms_norm
