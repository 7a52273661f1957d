"""The examples run on a tiny model folder, with each config, and read files as people save them."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
from corpus import CorpusError, docstrings_by_module, python_reference, read_columns

ROOT = Path(__file__).parents[1]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
TABLE = 'text,label\n"Fine, thanks",good\nCafé closed,bad\n'


def save_tiny_bert(folder, causal):
    from transformers import BertConfig, BertLMHeadModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "is", "to", ".", ","]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(words), is_decoder=causal, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    BertLMHeadModel(config).save_pretrained(folder)
    return folder


def _run(script, *arguments):
    devices = ["--trainer.devices=1", "--trainer.enable_progress_bar=false"]
    sys.argv = [script, *map(str, arguments), *devices]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("config", [None, *CONFIGS], ids=lambda path: path and path.name)
def test_the_language_model_learns(ranks, tmp_path, config):
    model_folder = save_tiny_bert(tmp_path, causal=True)
    arguments = [
        f"--model.name={model_folder}",
        "--model.learning_rate=0.02",
        *(["--config", config] if config else []),
    ]
    (output,) = ranks(1).run(_run, "language_model.py", *arguments)
    before, _, after = output.split("Held-out loss: ")[1].split()[:3]
    assert float(after) < 0.8 * float(before) and "Sample:" in output and "optimizer state" in output


def test_the_classifier_trains_on_a_table(ranks, tmp_path):
    model_folder = save_tiny_bert(tmp_path / "model", causal=False)
    (path := tmp_path / "a.csv").write_text("Review;Stars\n" + "the the;1\na of;5\n" * 40)
    columns = ["--data.text_column=review", "--data.label_column=stars", "--model.learning_rate=0.005"]
    columns.append("--trainer.max_epochs=10")
    (output,) = ranks(1).run(_run, "classifier.py", f"--model.name={model_folder}", f"--data.path={path}", *columns)
    assert "over 2 classes: 100.0%" in output


def test_python_ships_enough_text():
    assert len(python_reference()) > 100_000 and len(docstrings_by_module()) > 100


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        "Text\tLabel\nFine, thanks\tgood\nCafé closed\tbad".encode("utf-16"),
        "Reviews\n\nid; LABEL ;text\n1;good;Fine, thanks\n;;\n2;bad; Café closed\n".encode(),
    ],
)
def test_a_table_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content)
    assert read_columns(path, "text", "label") == [("Fine, thanks", "good"), ("Café closed", "bad")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode("cp1252"), "not UTF-8"),
        (TABLE.replace('"', "").encode(), "Line 2 .* more cells than the header"),
        (TABLE.replace("bad", "").encode(), "Line 3 .* its label is empty"),
        (b"sentence,label\n", "no header with the columns text, label"),
        (b"", "no header"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(CorpusError, match=cause):
        read_columns(path, "text", "label")
