"""Tiny Hugging Face models of many architectures, each with its inputs."""

import torch

from tests.support.oracle import Program, indices, see

VOCABULARY = 31
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
SEQUENCES = {
    f"{side}_{size}": n
    for side in ("encoder", "decoder")
    for size, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
SEQUENCES |= {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
}


def text(inputs):
    return {"input_ids": indices(inputs, VOCABULARY), "labels": indices(inputs, VOCABULARY)}


def labelled_text(inputs):
    return text(inputs) | {"labels": indices(inputs[:, 0], 2)}


def images(inputs):
    return {"pixel_values": inputs.repeat(1, 32).view(-1, 3, 8, 8).cumsum(2), "labels": indices(inputs[:, 0], 2)}


def speech(inputs):
    return {"input_features": inputs.repeat(1, 8).view(-1, 4, 12), "labels": indices(inputs, VOCABULARY)}


ARCHITECTURES = {
    "BertForSequenceClassification": (TEXT, labelled_text),
    "GPT2LMHeadModel": (TEXT, text),
    "GPTNeoXForCausalLM": (TEXT, text),
    "LlamaForCausalLM": (TEXT | {"num_key_value_heads": 1, "tie_word_embeddings": True}, text),
    "LlamaForCausalLM with LoRA": (TEXT, text),
    "MixtralForCausalLM": (TEXT | {"num_key_value_heads": 1, "num_local_experts": 6}, text),
    "MambaForCausalLM": ({key: TEXT[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")}, text),
    "T5ForConditionalGeneration": (
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
        text,
    ),
    "BartForConditionalGeneration": (SEQUENCES | {"max_position_embeddings": 16}, text),
    "WhisperForConditionalGeneration": (
        SEQUENCES | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 16},
        speech,
    ),
    "ViTForImageClassification": (SMALL | {"image_size": 8, "patch_size": 4}, images),
    "ResNetForImageClassification": ({"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}, images),
}


class Transformer(Program):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, None

    def configure_model(self):
        import peft
        import transformers

        architecture = getattr(transformers, self.name.split()[0])
        self.net = architecture(architecture.config_class(**ARCHITECTURES[self.name][0]))
        if "LoRA" in self.name:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
            self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        see("random state", torch.rand(1))

    def error(self, inputs):
        return self.net(**ARCHITECTURES[self.name][1](inputs)).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 2e-3, eps=1e-2)

    def on_validation_end(self):
        if self.name.startswith("Llama"):
            prompt, length = torch.tensor([[1, 2, 3]], device=self.device), 2 + 3 * self.global_rank
            see("generated", self.net.generate(input_ids=prompt, max_new_tokens=length))
