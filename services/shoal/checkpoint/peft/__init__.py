"""LoRA adapters in the format of the PEFT library. `adapter.py` reads one, as `lora_factors.py` holds it."""
