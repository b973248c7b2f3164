"""`bypath convert` on a small model that has learnt something, so that what is dropped shows in the loss."""

import json

import pytest
import torch
from support import close, new_model, prose, random_ids, run_python

import bypath
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.convert import heal as healing
from bypath.convert.recipe import Recipe
from bypath.convert.regression import Regression
from bypath.convert.run import converted_model, save_converted
from bypath.convert.skip import skip_layers
from bypath.convert.windows import gather_windows
from bypath.evaluate.receipt import verdicts
from bypath.train.hardware import Hardware

CPU = Hardware(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def windows(trained_dense, text_file):
    recipe = Recipe(depth=0.7, data=[str(text_file)], heal_minutes=0.1, calibration_tokens=1024)
    return gather_windows(recipe, trained_dense, Checkpoint(trained_dense).config)


def frozen(folder):
    return bypath.load(folder).requires_grad_(False)


def loss(model, ids):
    return model(ids, labels=ids.index_fill(1, torch.arange(32), -100), plan_tokens=32).cross_entropy.item()


@pytest.mark.usefixtures("steady_clock")  # with some dozens of steps, healing would catch up with the dense model
def test_a_converted_model_reloads_and_generates_in_a_new_process(command, trained_dense, text_file, tmp_path):
    flags = ["--depth=0.7", "--heal-minutes=0.15", "--calibration-tokens=512", "--json"]
    figures = json.loads(command("convert", trained_dense, f"--data={text_file}", f"--out={tmp_path}", *flags).out)
    assert figures["depth_share"] == 2 / 3
    assert 0 < figures["healing"]["steps"] < 9
    assert figures["after"]["step_bytes"] < figures["before"]["step_bytes"]
    assert figures["after"]["loss"] > figures["before"]["loss"]
    script = f"""
        import bypath, torch
        model, ids = bypath.load({str(tmp_path)!r}), torch.arange(5, 25)[None]
        new = dict(max_new_tokens=16, eos_token_id=None)
        print([model.generate(ids, use_cache=cached, **new)[0, 20:].tolist() for cached in (True, False)])
    """
    (completion,) = bypath.Engine(tmp_path, "f32").generate([list(range(5, 25))], 16, ignore_eos=True)
    assert json.loads(run_python(script)) == [completion.token_ids] * 2


def test_share_one_is_the_dense_model_even_with_no_data_or_tokenizer(command, tmp_path):
    dense, ids = new_model("dense", max_position_embeddings=64), random_ids(2, 40)
    dense.save_pretrained(tmp_path / "dense")
    printed = command("convert", tmp_path / "dense", "--depth=1", f"--out={tmp_path / 'out'}").out
    assert "own text" in printed
    assert "dense, int4" in printed
    assert torch.equal(bypath.load(tmp_path / "out")(ids).logits, dense(ids).logits)


def test_the_layer_that_does_nothing_is_the_one_dropped(trained_dense, windows):
    dense = frozen(trained_dense)
    for output in (dense.model.layers[1].self_attn.o_proj, dense.model.layers[1].mlp.down_proj):
        output.weight.zero_()
    skipping = skip_layers(dense, windows.calibration, 0.7)
    assert skipping.config.dropped_layers == [1]
    close(skipping(windows.checks).logits, dense(windows.checks).logits)


def test_routers_start_as_the_identity_and_run_their_share(trained_dense, windows):
    dense, ids = frozen(trained_dense), windows.checks
    routed = skip_layers(dense, windows.calibration, 0.7, routed=2)
    assert [route.selected.float().mean() for route in routed(ids).routes.values()] == pytest.approx([0.5] * 2, abs=0.1)
    for router in routed.model.depth_routers().values():
        router.aim_at(1)
    assert loss(routed, ids) == pytest.approx(loss(dense, ids), abs=0.01)


def test_regression_finds_a_low_rank_map():
    x, fit = torch.randn(500, 12, generator=torch.Generator().manual_seed(0)) + 3, Regression(12, 7, CPU.device)
    y = x[:, :2] @ torch.arange(14.0).view(2, 7).cos() + 5
    fit.add(x, y)
    reads, writes, bias = fit.solve(2, 0)
    close(x @ reads.T @ writes + bias, y, 1e-3)


@pytest.mark.parametrize("asked", [{"depth": 0.4}, {"depth": 0.7, "routers": True}])
def test_healing_helps_and_saves_what_it_scored(trained_dense, windows, steady_clock, asked):
    model, figures = converted_model(Checkpoint(trained_dense), Recipe(**asked, heal_minutes=1), windows, CPU)
    assert figures["loss"] < figures["loss_before"]
    assert healing.held_out_loss(model, windows.checks) == pytest.approx(figures["loss"], abs=1e-4)


def test_healing_that_diverges_changes_nothing(trained_dense, windows, steady_clock, monkeypatch):
    monkeypatch.setattr(healing, "RATE", 100.0)
    checkpoint = Checkpoint(trained_dense)
    healed, unhealed = (converted_model(checkpoint, Recipe(0.5, heal_minutes=each), windows, CPU) for each in (0.3, 0))
    assert healed[1]["steps"]
    close(healed[0].state_dict(), unhealed[0].state_dict(), 0)


@pytest.fixture
def steady_clock(monkeypatch):
    """A second for each look at the clock, so that a busy machine takes as many steps as an idle one."""
    monkeypatch.setattr(healing, "perf_counter", iter(range(10**6)).__next__)


def test_every_file_is_sampled_and_held_out_text_is_apart(trained_dense, tmp_path):
    for name, lines in (("a", 20_000), ("b", 1000), ("c", 1000)):
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{line} " for line in range(lines)))
    found = gather_windows(
        Recipe(0.5, data=[str(tmp_path)], heal_minutes=0.1), trained_dense, Checkpoint(trained_dense).config
    )

    def words(ids):
        return {word for row in ids.tolist() for word in read_tokenizer(trained_dense).decode(row).split()[1:-1]}

    assert {word[0] for word in words(torch.cat([found.receipt, found.checks, found.healing[:4]]))} == {"a", "b", "c"}
    assert not words(found.healing) & (words(found.receipt) | words(found.checks))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--depth"),
        (["--depth=0"], "above 0"),
        (["--depth=50"], "at most 1"),
        (["--depth=0.1"], "none of the 3 layers"),
        (["--depth=0.5", "--heal-minutes=-1"], "--heal-minutes"),
        (["--depth=0.5", "--device=abacus"], "not a device"),
        (["--depth=0.5", "--data=nowhere.txt"], "no file"),
        (["--depth=0.5", "--data=rows.csv", "--column=prose"], "prose"),
        (["--depth=0.5", "--data=short.txt"], "too little text"),
        (["--depth=0.5", "--out=."], "not an empty folder"),
    ],
)
def test_mistakes_show_before_the_weights_are_read(command, trained_dense, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Checkpoint, "read")
    (tmp_path / "rows.csv").write_text("text\n" + prose(50), encoding="utf-8")
    (tmp_path / "short.txt").write_text("A heron.")
    assert cause in command("convert", trained_dense, "--out=out", *flags, status=2).err
    assert not (tmp_path / "out").exists()


def test_a_routed_model_is_refused(command, trained, tmp_path):
    assert "already routed" in command("convert", trained, "--depth=0.5", f"--out={tmp_path}", status=2).err


def test_a_converted_model_trains_on(command, trained_dense, windows, text_file, tmp_path):
    model, _ = converted_model(Checkpoint(trained_dense), Recipe(0.7), windows, CPU)
    save_converted(model, trained_dense, tmp_path / "from")
    flags = [f"--from={tmp_path / 'from'}", f"--data={text_file}", "--steps=10", "--set=validations=1"]
    command("train", *flags, f"--out={tmp_path / 'out'}")
    assert loss(bypath.load(tmp_path / "out"), windows.checks) < loss(bypath.load(tmp_path / "from"), windows.checks)


@pytest.mark.parametrize(
    ("loss", "speed", "said"),
    [(3.05, 120, []), (3.5, 150, ["much worse"]), (3.2, 120, ["int4"]), (3.05, 99, ["no faster"])],
)
def test_the_receipt_says_what_is_wrong(loss, speed, said):
    runs = {"before": (3.0, 100), "int4": (3.1, 140), "after": (loss, speed)}
    lines = verdicts({name: {"loss": a, "decode_tokens_per_second": b} for name, (a, b) in runs.items()})
    assert len(lines) == len(said)
    assert all(words in line for words, line in zip(said, lines))


@pytest.mark.parametrize("share", [1.0, 0.7])
def test_twenty_bfloat16_steps_after_conversion_stay_finite(trained_dense, windows, share):
    recipe = Recipe(depth=share, routers=True)
    model, _ = converted_model(Checkpoint(trained_dense), recipe, windows, CPU)
    model.requires_grad_().bfloat16().train()
    optimizer, norms = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for ids in windows.calibration[:4].repeat(10, 1).split(2):
        model(ids, labels=ids).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    assert len(norms) == 20 and all(norm < 10 * norms[0] for norm in norms)
