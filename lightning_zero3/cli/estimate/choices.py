"""The values that the flags of `plan` accept. Nothing here imports torch, so that `--help` is quick."""

PRECISIONS = {  # The dtype that a parameter shows, and the one that matrices are multiplied in.
    "bf16-true": ("bfloat16", "bfloat16"),
    "bf16-mixed": ("float32", "bfloat16"),
    "16-true": ("float16", "float16"),
    "16-mixed": ("float32", "float16"),
    "32-true": ("float32", "float32"),
    "64-true": ("float64", "float64"),
}
# The tensors of state that a fused optimizer keeps for each parameter.
STATES = {"adamw": 2, "adam": 2, "sgd": 0, "sgd-momentum": 1, "adagrad": 1, "rmsprop": 1, "lion": 1, "muon": 1}
OFFLOADS = ("auto", "cpu", "nvme", "none")
ACTIVATION_OFFLOADS = ("auto", "cpu", "none")
# The bytes of a quantized weight. NF4 has an 8-bit scale for each 64, and an fp32 one for each 256 of those.
BASES = {"nf4": 1 / 2 + 1 / 64 + 4 / (64 * 256), "int8": 1.0}
STATE_DTYPES = {"auto": None, "bfloat16": 2, "int8": 1}  # The bytes of a moment, if they are not the master's.
GRADIENT_DTYPES = ("auto", "bfloat16")
LOSS_CHUNK_TOKENS = 1024  # As in configs/long-context.yaml.
