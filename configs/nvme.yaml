# What neither the GPUs nor the host can hold goes to disk. For either example:
#   python examples/language_model.py --config configs/nvme.yaml
trainer:
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      nvme_path: /var/tmp # A folder on a fast local disk, or a list of them.
