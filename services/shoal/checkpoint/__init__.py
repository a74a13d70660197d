"""Finds a model's files, and reads its config, tokenizer and tensors.

A service finds the files with `hub/`, and then reads them through `model_config.py` (the architecture),
`model_card.py` (the tokens) and `weights.py`. Those three use `model_files.py`, which hides whether the
checkpoint is a `folder.py` of safetensors or in `gguf/`. Adapters are read by `peft/`.

The back ends know no file format. They get the forms in `tensors.py`, `quantized_matrix.py` and
`lora_factors.py`.
"""
