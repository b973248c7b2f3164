"""Training one model, and comparing twins."""
