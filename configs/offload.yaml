# Weights, gradients and optimizer state all in host memory; "auto" would keep on the GPU what fits. For either example:
#   python examples/language_model.py --config configs/offload.yaml
trainer:
  precision: bf16-true # The fp32 masters are kept behind the bf16 weights.
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      offload_parameters: cpu
      offload_optimizer: cpu
      device_memory: 1GB # The most that cached weights and data in transit may take.
