# Plain ZeRO-3: everything is sharded over the devices, and nothing is offloaded. For either example:
#   python examples/language_model.py --config configs/no-offload.yaml
trainer:
  devices: auto
  strategy: zero3
