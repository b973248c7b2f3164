"""LoRA adapters in PEFT's format, and folders of several with a planner. Reading them needs no torch."""
