"""Fine-tune distilgpt2 on a text file with clip, SAM and AdamW, in the transformers Trainer.

    python examples/finetune_gpt2.py my_text.txt

The last tenth of the file is held out. It needs the extra `transformers`.
"""

import argparse
import pathlib
import tempfile

import torch
import transformers

import functorch_optim as fo
from functorch_optim.integrations.transformers import ChainTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=pathlib.Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--block", type=int, default=64, help="tokens in one example")
parser.add_argument("--output", type=pathlib.Path, help="a folder in which to save the result")
options = parser.parse_args()

text = options.text.read_text(encoding="utf-8-sig")
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
if len(tokens) < 10 * options.block:
    parser.error(f"{options.text} has {len(tokens)} tokens, and {10 * options.block} are needed.")
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.block, options.block)]
held_out = len(rows) // 10

model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
tx = fo.chain(
    fo.clip_by_global_norm(1.0),
    fo.sam(rho=0.05),
    fo.scale_by_adam(),
    fo.add_decayed_weights(0.1, mask=~fo.glob("*.bias", "*.ln_*")),
    fo.scale_by_learning_rate(1e-4),  # The Trainer's schedule scales it.
)

with tempfile.TemporaryDirectory() as scratch:
    arguments = transformers.TrainingArguments(
        scratch,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        lr_scheduler_type="cosine",
        warmup_steps=options.steps // 10,
        logging_steps=10,
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
    )
    trainer = ChainTrainer(
        model,
        arguments,
        train_dataset=rows[:-held_out],
        eval_dataset=rows[-held_out:],
        tx=tx,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

for group in trainer.optimizer.param_groups:
    print(f"weight decay {group['weight_decay']} on {len(group['params'])} tensors")
print(f"held-out loss: {before:.3f} before, {after:.3f} after")
if options.output:
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
