"""Fine-tunes a language model on a text file with Hugging Face's Trainer.

python examples/trainer.py --data book.txt
atoll launch -n 2 examples/trainer.py --data book.txt --lora
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import atoll

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a text file")
parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--lora", action="store_true", help="train and send only adapters")
parser.add_argument("--out", default="tuned")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

tokens = torch.tensor(tokenizer(options.data.read_text(), verbose=False).input_ids)
examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]
held_out = max(len(examples) // 50, 1)

diloco = atoll.transformers.DiLoCo(sync_every=50)
trainer = Trainer(
    model,
    TrainingArguments(options.out, max_steps=options.steps, eval_strategy="steps", eval_steps=100),
    train_dataset=examples[:-held_out],
    eval_dataset=examples[-held_out:],
    processing_class=tokenizer,
    callbacks=[diloco],
)
trainer.train()

if diloco.run.is_leader:
    trainer.save_model()
print(f"model {diloco.run.fingerprint}, from {diloco.run.last_round.contributors}")
