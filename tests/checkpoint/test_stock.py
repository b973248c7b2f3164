"""With both routings off, the decoder is Llama or Qwen."""

import pytest
import torch
from support import DENSE, close, edit_json, random_ids
from transformers import AutoConfig, AutoModelForCausalLM

import bypath
from bypath.errors import UsageError

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
STOCK = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
}


def save_stock(folder, kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **DENSE | {"hidden_size": 48} | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="50KB")
    return model.eval()


@pytest.mark.parametrize("name", STOCK)
def test_logits_match_transformers(tmp_path, name):
    stock, ids = save_stock(tmp_path, STOCK[name][0], **STOCK[name][1]), random_ids(2, 70)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = stock(ids).logits
    close(bypath.load(tmp_path)(ids).logits, expected)
    scores = bypath.Engine(tmp_path, "f32").score(ids[0, :1], ids[0, 1:])
    close(torch.tensor(scores), expected[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0], 1e-4)


def test_any_id_in_a_list_ends_the_text(tmp_path):
    save_stock(tmp_path, "llama", eos_token_id=None)
    (free,) = bypath.Engine(tmp_path, "f32").generate([[4, 5]], 6)
    stop = free.token_ids[3]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, stop])
    expected = free.token_ids[: free.token_ids.index(stop) + 1]
    (stopped,) = bypath.Engine(tmp_path, "f32").generate([[4, 5]], 6)
    assert (stopped.token_ids, stopped.finish_reason) == (expected, "stop")
    assert bypath.load(tmp_path).generate(torch.tensor([[4, 5]]), max_new_tokens=6)[0, 2:].tolist() == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tmp_path, changes, cause):
    save_stock(tmp_path, "qwen3")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UsageError, match=cause):
        bypath.load(tmp_path)
