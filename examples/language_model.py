"""Fine-tune a causal language model, and show the loss before and after, a sample, and where the memory went.

python examples/language_model.py
python examples/language_model.py --model.name openai-community/gpt2 --data.path my.txt --trainer.devices 2
python examples/language_model.py --config configs/offload.yaml
"""

import sys
from pathlib import Path
from typing import Literal

import lightning as L
import torch
from adapters import quantizing, with_adapters
from chunked_loss import chunked_loss, require_plain_head
from corpus import CorpusError, python_reference, read_columns, read_text
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


class LanguageModel(L.LightningModule):
    """An ordinary LightningModule: nothing in it knows the strategy.

    Args:
        name: A Hugging Face name, or a folder.
        learning_rate: For AdamW.
        lora_rank: With a rank, only LoRA adapters are trained.
        checkpointing: Whether backward computes each layer's activations again, so that they need not be kept.
        loss_chunk: With a number of tokens, the logits are made for that many at a time.
        quantization: How bitsandbytes is to store the frozen base of a LoRA run.
    """

    def __init__(
        self,
        name: str = "distilbert/distilgpt2",
        learning_rate: float = 1e-4,
        lora_rank: int = 0,
        checkpointing: bool = False,
        loss_chunk: int = 0,
        quantization: Literal["nf4", "int8"] | None = None,
    ) -> None:
        super().__init__()
        if quantization and not lora_rank:
            raise ValueError("A quantized model cannot be trained itself. Give `--model.lora_rank` too.")
        self.save_hyperparameters()
        self.name, self.learning_rate, self.lora_rank = name, learning_rate, lora_rank
        self.checkpointing, self.loss_chunk, self.quantization = checkpointing, loss_chunk, quantization
        self.model, self.head_is_checked = None, False

    def configure_model(self) -> None:
        """What is built here is sharded as it is made, so it need not fit on a GPU."""
        if self.model is None:
            settings = quantizing(self.quantization, self.trainer.strategy.root_device) if self.quantization else {}
            self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.get_default_dtype(), **settings)
            self.model.train()
            if self.checkpointing:
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.lora_rank:
                self.model = with_adapters(self.model, self.lora_rank)

    def loss_of(self, tokens: Tensor) -> Tensor:
        if not self.loss_chunk:
            return self.model(tokens, labels=tokens).loss
        if not self.head_is_checked:
            require_plain_head(self.model, tokens)
            self.head_is_checked = True
        return chunked_loss(self.model, tokens, self.loss_chunk)

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.loss_of(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("validation_loss", self.loss_of(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


class Text(L.LightningDataModule):
    """Text cut into sequences, of which every tenth is held out.

    Args:
        name: Whose tokenizer to use.
        path: A text file, or a CSV or TSV file. By default, the Python language reference.
        text_column: The column to read from a table.
        length: Tokens in a sequence.
        batch_size: Sequences in a batch, on each rank.
    """

    def __init__(
        self, name: str, path: Path | None = None, text_column: str = "text", length: int = 128, batch_size: int = 2
    ) -> None:
        super().__init__()
        if path is None:
            text = python_reference()
        elif path.suffix.lower() in (".csv", ".tsv"):
            text = "\n\n".join(cell for (cell,) in read_columns(path, text_column))
        else:
            text = read_text(path)
        self.tokenizer, self.batch_size = AutoTokenizer.from_pretrained(name), batch_size
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        if len(tokens) < 2 * length:
            raise CorpusError(f"{path} has {len(tokens)} tokens, too few for two sequences. Lower `--data.length`.")
        self.sequences = tokens.unfold(0, length, length)

    def train_dataloader(self) -> DataLoader:
        kept = [sequence for index, sequence in enumerate(self.sequences) if index % 10]
        return DataLoader(kept, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.sequences[::10], self.batch_size)


class MemoryReport(L.Callback):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def on_before_optimizer_step(self, trainer: L.Trainer, *_: object) -> None:
        usage = getattr(trainer.strategy, "memory_usage", dict)()
        self.lines = [f"  {tier:7}{use:16}{size / 1e6:9,.0f} MB" for tier in usage for use, size in usage[tier].items()]


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.name", "data.name")


def main() -> None:
    memory = MemoryReport()
    defaults = {"strategy": "zero3_offload", "devices": 1, "max_epochs": 1, "max_steps": 25, "gradient_clip_val": 1.0}
    defaults |= {"limit_val_batches": 8, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}
    defaults |= {"callbacks": [memory]}
    cli = CLI(LanguageModel, Text, None, trainer_defaults=defaults, seed_everything_default=0, run=False)
    trainer, model, data = cli.trainer, cli.model, cli.datamodule

    (before,) = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data)
    (after,) = trainer.validate(model, data, verbose=False)

    if trainer.is_global_zero:
        prompt = data.sequences[len(data.sequences) // 20 * 10, None, :16]
        sample = model.model.eval().generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48, do_sample=True, top_k=20, pad_token_id=0
        )
        print(f"\nHeld-out loss: {before['validation_loss']:.3f} before, {after['validation_loss']:.3f} after")
        print(f"\nSample:\n{data.tokenizer.decode(sample[0])}")
        print("\nMemory held by the strategy at the last step:", *memory.lines, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except CorpusError as error:
        sys.exit(str(error))
