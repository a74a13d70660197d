"""Answers a question from passages: an embedder finds them, a reranker orders them, and a chat model reads.

All three models are behind one address. Start them with the command below, and then run this file.

    shoal up --model HuggingFaceTB/SmolLM2-360M-Instruct --model sentence-transformers/all-MiniLM-L6-v2 \\
        --model cross-encoder/ms-marco-MiniLM-L6-v2
"""

import argparse
import math

from shoal.client import Client

PASSAGES = [
    "The ferry to Skarvik leaves from pier 4 at 7:40 on weekdays.",
    "The ferry to Lund Island leaves from pier 2 at noon, and takes no cars.",
    "Tickets for all ferries are sold in the green kiosk by the fish market.",
    "The lighthouse on Skarvik was built in 1871, and is open to visitors in summer.",
    "The harbour office lends bicycles for a deposit of twenty crowns.",
    "Herring gather in the outer bay from September until the first ice.",
]
CANDIDATES, KEPT = 4, 2


def cosine(one: list[float], other: list[float]) -> float:
    return sum(x * y for x, y in zip(one, other, strict=True)) / (math.hypot(*one) * math.hypot(*other))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question", nargs="?", default="Which pier does the ferry to Skarvik leave from?")
question = parser.parse_args().question

# No call names a model, so each goes to the first one of its kind.
with Client() as client:
    vectors = dict(zip(PASSAGES, client.embed(PASSAGES).vectors, strict=True))
    [asked] = client.embed(question).vectors
    candidates = sorted(PASSAGES, key=lambda each: cosine(asked, vectors[each]), reverse=True)[:CANDIDATES]

    best = client.rerank(question, candidates, top_n=KEPT).results
    for each in best:
        print(f"{each.score:7.3f}  {candidates[each.index]}")

    context = "\n".join(candidates[each.index] for each in best)
    chat = [{"role": "user", "content": f"{context}\n\nAnswer from the text above. {question}"}]
    print(f"\n{client.generate(chat, temperature=0, max_tokens=48).text}")
