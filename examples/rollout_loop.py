"""Reinforcement learning in small: sample from the cluster, train, and send the new weights back.

It teaches the model to answer briefly. Start `shoal up` on this machine, and then run this file.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from shoal.client import Admin, Client

QUESTIONS = ["Why is the sea salty?", "What is a shoal?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
rounds = parser.parse_args().rounds

# A worker that restarts loads the weights from here again, so the folder outlives this program.
folder = Path(tempfile.mkdtemp(prefix="shoal-policy-"))

with Client() as client, Admin() as admin:
    policy = AutoModelForCausalLM.from_pretrained(client.get_model().name, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5)
    for number in range(1, rounds + 1):
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        futures = [
            client.submit(chat, n=6, temperature=1, max_tokens=48, return_prompt_token_ids=True)
            for chat in chats
        ]
        for group in (future.result() for future in futures):
            lengths = torch.tensor([float(len(each.token_ids)) for each in group.completions])
            print(f"weights {group.completions[0].weights[0].version}: {lengths.mean():.1f} tokens an answer")
            for completion, advantage in zip(group.completions, lengths.mean() - lengths, strict=True):
                ids = torch.tensor([group.prompt.token_ids + completion.token_ids])
                labels = ids.clone()
                labels[0, : len(group.prompt.token_ids)] = -100
                (advantage * policy(ids, labels=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

        policy.save_pretrained(folder)
        result = admin.update_weights(folder, version=f"round-{number}")
        if not result.success:
            raise SystemExit(result.message)
print(f"The cluster now serves the weights in {folder}.")
