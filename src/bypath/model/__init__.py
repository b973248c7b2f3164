"""The torch model: the definition of what Bypath computes, and the engine's oracle."""
