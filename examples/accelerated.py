"""Fine-tunes a language model on a text file, in a loop that uses Accelerate.

python examples/accelerated.py --data book.txt
atoll launch -n 2 examples/accelerated.py --data book.txt
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import atoll

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a text file")
parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--out", default="tuned")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(options.data.read_text(), verbose=False).input_ids)
rows = tokens.unfold(0, 64, 64)

accelerator = Accelerator(gradient_accumulation_steps=2)
model = AutoModelForCausalLM.from_pretrained(options.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = get_scheduler("linear", optimizer, options.steps // 10, options.steps)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

with atoll.torch.DiLoCo(model, optimizer, scheduler=scheduler, sync_every=50) as run:
    for step in run.steps(options.steps):
        torch.manual_seed(step * 1000 + run.slot)  # each peer draws its own data
        for _ in range(accelerator.gradient_accumulation_steps):
            batch = rows[torch.randint(len(rows), (4,))].to(accelerator.device)
            with accelerator.accumulate(model):
                loss = model(batch, labels=batch).loss
                accelerator.backward(loss)
                optimizer.step()  # counts only when the gradients are whole
                scheduler.step()
                optimizer.zero_grad()
            run.log(loss=loss)

if run.is_leader:
    accelerator.unwrap_model(model).save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
print(f"model {run.fingerprint}, from {run.last_round.contributors}")
