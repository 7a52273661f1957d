"""Reads and writes Hugging Face's folders, for `plan` and `export --format hf`. transformers and PEFT are optional."""
