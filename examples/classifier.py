"""Fine-tune BERT to classify text. By default: from which standard-library module is this docstring?

python examples/classifier.py
python examples/classifier.py --model.name FacebookAI/roberta-base --data.path reviews.csv --data.label_column stars
"""

import random
import sys
from pathlib import Path

import lightning as L
import torch
from adapters import with_adapters
from corpus import CorpusError, docstrings_by_module, read_columns
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Classifier(L.LightningModule):
    """A pretrained encoder with a new head.

    Args:
        classes: Counted from the data.
        name: A Hugging Face name, or a folder.
        learning_rate: For AdamW.
        lora_rank: With a rank, only LoRA adapters are trained, and the head.
    """

    def __init__(
        self, classes: int, name: str = "google-bert/bert-base-uncased", learning_rate: float = 5e-5, lora_rank: int = 0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classes, self.name, self.learning_rate, self.lora_rank = classes, name, learning_rate, lora_rank
        self.model = None

    def configure_model(self) -> None:
        if self.model is None:
            self.model = AutoModelForSequenceClassification.from_pretrained(
                self.name, num_labels=self.classes, ignore_mismatched_sizes=True, dtype=torch.get_default_dtype()
            ).train()
            if self.lora_rank:
                self.model = with_adapters(self.model, self.lora_rank, task_type="SEQ_CLS")

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        right = self.model(**batch).logits.argmax(1) == batch["labels"]
        self.log("accuracy", right.float().mean(), prog_bar=True, sync_dist=True, batch_size=len(right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


class LabelledText(L.LightningDataModule):
    """Texts with labels, of which a fifth are held out.

    Args:
        name: Whose tokenizer to use.
        path: A table with a header, parted by commas, semicolons or tabs. By default, Python's own docstrings.
        text_column: The column with the text.
        label_column: The column with its label.
        length: The most tokens to keep of a text.
        batch_size: Texts in a batch, on each rank.
    """

    def __init__(
        self,
        name: str,
        path: Path | None = None,
        text_column: str = "text",
        label_column: str = "label",
        length: int = 64,
        batch_size: int = 8,
    ) -> None:
        super().__init__()
        rows = docstrings_by_module() if path is None else read_columns(path, text_column, label_column)
        labels = sorted({label.casefold() for _, label in rows})
        if len(labels) < 2:
            raise CorpusError(f"{path} needs at least two different labels, but has {labels}.")
        self.classes, self.length, self.batch_size = len(labels), length, batch_size
        self.examples = [(text, labels.index(label.casefold())) for text, label in rows]
        random.Random(0).shuffle(self.examples)
        self.held_out = max(1, len(rows) // 5)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(self, examples: list[tuple[str, int]]) -> dict[str, Tensor]:
        texts, labels = zip(*examples, strict=True)
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=self.length, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.examples[self.held_out :], self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.examples[: self.held_out], self.batch_size, collate_fn=self.collate)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.name", "data.name")
        parser.link_arguments("data.classes", "model.classes", apply_on="instantiate")


def main() -> None:
    defaults = {"strategy": "zero3_offload", "devices": 1, "max_epochs": 2, "gradient_clip_val": 1.0}
    defaults |= {"num_sanity_val_steps": 2, "logger": False, "enable_checkpointing": False}
    cli = CLI(Classifier, LabelledText, None, trainer_defaults=defaults, seed_everything_default=0, run=False)
    cli.trainer.fit(cli.model, cli.datamodule)
    (result,) = cli.trainer.validate(cli.model, cli.datamodule, verbose=False)
    if cli.trainer.is_global_zero:
        print(f"Held-out accuracy over {cli.datamodule.classes} classes: {result['accuracy']:.1%}")


if __name__ == "__main__":
    try:
        main()
    except CorpusError as error:
        sys.exit(str(error))
