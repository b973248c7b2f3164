"""Importing this module lets transformers' Auto classes load Bypath checkpoints, with no remote code."""

import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bypath.config import BypathConfig
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.decoder import BypathModel

AutoConfig.register(BypathConfig.model_type, BypathConfig, exist_ok=True)
AutoModel.register(BypathConfig, BypathModel, exist_ok=True)
AutoModelForCausalLM.register(BypathConfig, BypathForCausalLM, exist_ok=True)
# Trainer's label smoothing shifts the labels only for a class that is named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[BypathConfig.model_type] = BypathForCausalLM.__name__
# Given a path, TRL looks the class up here by its name.
transformers.BypathForCausalLM = BypathForCausalLM
