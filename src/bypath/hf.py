"""Importing this module lets transformers' Auto classes load Bypath checkpoints, with no remote code."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from bypath.config import BypathConfig
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.decoder import BypathModel

AutoConfig.register(BypathConfig.model_type, BypathConfig, exist_ok=True)
AutoModel.register(BypathConfig, BypathModel, exist_ok=True)
AutoModelForCausalLM.register(BypathConfig, BypathForCausalLM, exist_ok=True)
