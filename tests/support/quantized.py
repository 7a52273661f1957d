"""LoRA on bases that bitsandbytes, torchao or the program itself has quantized."""

import torch
from torch import nn

from tests.support.hugging_face import TEXT, text
from tests.support.oracle import WIDTH, Program

BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "nf4 stored as floats": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 2.0},
}


def save_base(folder, seed=0):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | sizes)).save_pretrained(folder)
    return folder


class Adapting(Program):
    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02, eps=1e-2)


class QLoRA(Adapting):
    """`kind` is None for a folder that is quantized already."""

    def __init__(self, folder, kind):
        super().__init__()
        self.folder, self.kind, self.net = folder, kind, None

    def configure_model(self):
        import peft
        import transformers

        if self.net is None:
            settings = {"device_map": {"": self.trainer.strategy.root_device}}
            if self.kind is not None:
                settings["quantization_config"] = transformers.BitsAndBytesConfig(**BITSANDBYTES[self.kind])
            base = transformers.AutoModelForCausalLM.from_pretrained(self.folder, **settings)
            if self.kind != "nf4 stored as floats":
                peft.prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
            self.net = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])).train()
            for layer in self.net.modules():  # On some CPUs, evaluation would repack the weights, and round them.
                vars(layer).update({"support_avx512bf16_for_cpu": False} if hasattr(layer, "quant_state") else {})

    def error(self, inputs):
        return self.net(**text(inputs)).loss


class BetweenTrainedLayers(Adapting):
    """Three frozen layers, each of which `quantized` gets when all have been made."""

    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            frozen = [nn.Linear(64, 64, bias=False).requires_grad_(False) for _ in range(3)]
            first, last = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
            self.net = nn.Sequential(first, *map(self.quantized, frozen), nn.Tanh(), last)


class TorchaoNf4(BetweenTrainedLayers):
    def quantized(self, layer):
        from torchao.quantization import to_nf4

        layer.weight = nn.Parameter(to_nf4(layer.weight.data, 64, 16), requires_grad=False)
        return layer
