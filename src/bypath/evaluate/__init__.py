"""What a model is worth on the engine: its causal score, and its speed."""
