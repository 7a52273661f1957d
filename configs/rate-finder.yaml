# Finds the learning rate, saves the plot as lr_find.png, and trains with that rate. For either example:
#   python examples/classifier.py --config configs/rate-finder.yaml --trainer.devices 3
trainer:
  strategy:
    class_path: lightning_zero3.Zero3Strategy
    init_args:
      auto_lr_find: true # Or the name of the module's attribute, if it is neither `lr` nor `learning_rate`.
