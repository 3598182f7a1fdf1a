"""The scripts in examples/, run as a user runs them."""

import pathlib
import re
import subprocess
import sys

import pytest
import transformers

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


def run(*command):
    return subprocess.check_output([sys.executable, *map(str, command)], cwd=EXAMPLES, text=True)


def accuracies(output):
    return [float(found) for found in re.findall(r"held-out accuracy ([\d.]+)%", output)]


@pytest.mark.slow
def test_the_demo_reaches_97_percent_in_both_loops_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    output = run("demo.py")
    functional, classic = accuracies(output)
    assert min(functional, classic) >= 97
    assert re.search(r"optimizer step: [\d.]+ ms; torch's", output)


@pytest.mark.slow
def test_mixed_precision():
    assert accuracies(run("mixed_precision.py"))[-1] > 93


@pytest.mark.slow
def test_train_from_recipe():
    assert accuracies(run("train_from_recipe.py", "recipe.yaml"))[-1] > 95


def torchrun(ranks, *command):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run("-m", "torch.distributed.run", *loopback, f"--nproc-per-node={ranks}", *command)


@pytest.mark.slow
def test_torchrun_trains_and_resumes(tmp_path):
    command = ["distributed.py", tmp_path, "--epochs"]
    (first,), (second,) = (accuracies(torchrun(2, *command, epochs)) for epochs in (1, 2))
    assert second > first > 80


@pytest.mark.slow
def test_pretraining_resumes_on_another_number_of_ranks(tmp_path):
    def loss(ranks, folder, *options):
        output = torchrun(ranks, "pretrain.py", __file__, tmp_path / folder, "--steps=12", *options)
        return float(re.search(r"held-out loss ([\d.]+), 0 steps skipped", output)[1])

    halfway, resumed = loss(2, "stopped", "--stop-at=6"), loss(1, "stopped")
    assert resumed == pytest.approx(loss(1, "unbroken"), abs=2e-3) and resumed < halfway < 5


@pytest.mark.slow
def test_finetune_lowers_the_held_out_loss_with_its_decay_applied(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path)
    output = run("finetune_gpt2.py", "demo.py", "--model", tmp_path)
    before, after = map(float, re.search(r"loss: ([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before
    assert "weight decay 0.1 on 6 tensors" in output
