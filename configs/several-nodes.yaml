# Two nodes, with all their GPUs. For either example, under `srun`, or on each node with its own NODE_RANK:
#   MASTER_ADDR=first-node MASTER_PORT=29500 NODE_RANK=0 python examples/language_model.py --config configs/several-nodes.yaml
trainer:
  num_nodes: 2
  devices: auto
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      fetch: all_gather # Over NCCL. On a slow network, "shared" sends the weights only once a step.
      timeout: 600 # Seconds that a rank waits for another.
