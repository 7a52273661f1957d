"""The examples run on a tiny model folder, with each config, and read files as people save them."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from adapters import quantizing, with_adapters
from chunked_loss import chunked_loss, require_plain_head
from corpus import CorpusError, docstrings_by_module, python_reference, read_columns, read_text

from tests.support import oracle
from tests.support.hugging_face import TEXT
from tests.support.quantized import save_base
from tests.support.ranks import ON_GPU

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


def _run(script, *arguments, devices=1):
    sys.argv = [script, *map(str, arguments), f"--trainer.devices={devices}", "--trainer.enable_progress_bar=false"]
    if torch.distributed.get_world_size() > 1:
        accelerator = "tests.support.oracle.SharedCard" if ON_GPU else "CPUAccelerator"
        sys.argv.append(f"--trainer.accelerator={json.dumps({'class_path': accelerator})}")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return output.getvalue()


def tiny_causal(kind, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **TEXT, num_key_value_heads=1, head_dim=8, **more)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("chunk_tokens", [1, 5, 100])
@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("llama", True), ("gpt2", False), ("gpt_neox", False)])
def test_the_chunked_loss_is_the_models_own(kind, lora, chunk_tokens):
    model, tokens = tiny_causal(kind).eval(), torch.randint(31, (2, 9))
    model = with_adapters(model, 2) if lora else model
    require_plain_head(model, tokens)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = chunked_loss(model, tokens, chunk_tokens), model(tokens, labels=tokens).loss
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, trained)) for loss in losses))


@pytest.mark.parametrize(
    ("kind", "more"),
    [("gemma2", {}), ("granite", {"logits_scaling": 2.0}), ("mixtral", {"output_router_logits": True})],
)
def test_the_chunked_loss_refuses_a_model_whose_own_is_another(kind, more):
    with pytest.raises(ValueError, match="cannot be taken in chunks"):
        require_plain_head(tiny_causal(kind, **more), torch.randint(31, (2, 9)))


@pytest.mark.parametrize("config", [None, *CONFIGS], ids=lambda path: path and path.name)
def test_the_language_model_learns(ranks, tmp_path, config):
    model_folder, name = save_tiny_bert(tmp_path, causal=True), config and config.stem
    if name == "long-context":  # BERT's head is more than one matrix.
        tiny_causal("llama", initializer_range=0.2).save_pretrained(model_folder)
    elif name == "qlora":  # bitsandbytes' kernel for some CPUs needs whole blocks.
        save_base(model_folder)
    arguments = [*(["--config", config] if config else []), f"--model.name={model_folder}", "--data.length=32"]
    arguments += ["--model.learning_rate=0.02", f"--trainer.default_root_dir={tmp_path}"]
    output, *_ = (ranks(2, 2) if name == "several-nodes" else ranks(1)).run(_run, "language_model.py", *arguments)
    before, _, after = output.split("Held-out loss: ")[1].split()[:3]
    most = 0.95 if name in ("lora", "qlora") else 0.8  # The frozen head of this random model keeps most of the loss.
    assert float(after) < most * float(before) and "Sample:" in output and "optimizer state" in output


def test_an_evaluation_leaves_a_quantized_base_fit_to_train_on(tmp_path):
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(save_base(tmp_path), **quantizing("nf4", torch.device("cpu")))
    model, tokens = with_adapters(base, 2), torch.arange(12).view(2, 6)
    with torch.no_grad():
        model.eval()(tokens)
    model.train()(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_B" in name)


def _on_a_table(folder):
    model_folder = save_tiny_bert(folder / "model", causal=False)
    (path := folder / "a.csv").write_text("Review;Stars\n" + "the the;1\na of;5\n" * 40)
    columns = ["--data.text_column=review", "--data.label_column=stars", f"--trainer.default_root_dir={folder}"]
    return ["classifier.py", f"--model.name={model_folder}", f"--data.path={path}", *columns]


def test_the_classifier_trains_on_a_table(ranks, tmp_path):
    (output,) = ranks(1).run(_run, *_on_a_table(tmp_path), "--model.learning_rate=0.005", "--trainer.max_epochs=10")
    assert "over 2 classes: 100.0%" in output


class Witness(oracle.Observer):
    def on_train_start(self, trainer, module):
        oracle._seen[:] = [("rate", module.learning_rate)]


def _run_witnessed(*arguments):
    _run(*arguments, "--trainer.callbacks+=tests.test_examples.Witness", "--trainer.max_epochs=1", devices=3)
    return oracle._seen


def test_the_classifier_finds_its_rate_on_three_ranks_and_trains_as_if_given_it(ranks, tmp_path):
    arguments = [*_on_a_table(tmp_path), "--model.lora_rank=2"]
    found = ranks(3).run(_run_witnessed, *arguments, "--config", ROOT / "configs" / "rate-finder.yaml")
    fresh = ranks(3).run(_run_witnessed, *arguments, f"--model.learning_rate={found[0][0][1]!r}")
    oracle.assert_same(fresh, found, tolerance=0)
    assert found[0][0][1] != 5e-5 and (tmp_path / "lr_find.png").exists()


def test_python_ships_enough_text():
    assert len(python_reference()) > 100_000 and len(docstrings_by_module()) > 100


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_text_however_it_was_saved(tmp_path, bom, encoding, line_end):
    text = "Café\n\n日本語 🙂\n"
    (path := tmp_path / "a.txt").write_text(bom + text, encoding, newline=line_end)
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Café closed".encode("cp1252"), r"a.txt is not UTF-8 text \(see byte 3\)"),
        ("Café".encode()[:-1], "a.txt is not UTF-8"),
        ("Café".encode("utf-16")[:-1], "a.txt is not UTF-8"),
        (None, "Cannot read .*a.txt: No such file"),
    ],
)
def test_text_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(CorpusError, match=cause):
        read_text(tmp_path / "a.txt")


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
