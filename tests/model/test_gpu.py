"""The model and the trainer on a GPU, against the CPU."""

import pytest
import torch
from support import close, gradients, left_padded, new_model, random_ids, tiny_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_training_pass_matches_the_cpu(routing):
    model, ids, results = new_model(routing).train(), random_ids(4, 32), []
    for device in ("cpu", "cuda"):
        model.to(device)(ids.to(device), labels=ids.to(device), return_logits=False).loss.backward()
        results.append({name: grad.cpu() for name, grad in gradients(model).items()})
    close(*results, 1e-3)


def test_generation_matches_the_cpu(routing):
    model, (ids, mask) = new_model(routing), left_padded([[5], range(1, 21)])
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=12)
    assert (
        model.cuda().generate(ids.cuda(), attention_mask=mask.cuda(), max_new_tokens=12).tolist() == expected.tolist()
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_training_learns(text_file, tmp_path, compiled):
    first = tiny_run(text_file, tmp_path / "first", device="cuda", steps=1).train()
    last = tiny_run(text_file, tmp_path / "last", device="cuda", steps=60, compile=compiled).train()
    assert last["bits_per_byte"] < 0.7 * first["bits_per_byte"]
