# LoRA: the frozen weights cost their own bytes alone, and stay out of checkpoints. For either example:
#   python examples/language_model.py --config configs/lora.yaml
model:
  lora_rank: 8
  learning_rate: 1e-3
trainer:
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      exclude_frozen_parameters: true
