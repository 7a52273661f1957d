# Long sequences, where activations and logits take more memory than the model. For the language model:
#   python examples/language_model.py --config configs/long-context.yaml --model.name NAME --data.length 32768
model:
  checkpointing: true
  loss_chunk: 1024 # Tokens whose logits exist at once.
data:
  length: 1024 # The most that the default model takes.
  batch_size: 1
trainer:
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      offload_activations: cpu # Each layer's input waits on the host. "auto" sends only what does not fit.
