# QLoRA: the frozen base is quantized as it is read, and sharded in 4 bits. It needs `pip install bitsandbytes`.
#   python examples/language_model.py --config configs/qlora.yaml --model.name NAME --trainer.precision bf16-true
model:
  quantization: nf4
  lora_rank: 8
  learning_rate: 1e-3
  checkpointing: true
trainer:
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      exclude_frozen_parameters: true
