"""Speculation: a sequence feeds guesses after its last token, and so may gain several tokens in one step.

A guess stands if it is the token that sampling draws there. Noise depends only on position, so guesses
change how many steps an answer takes, and nothing else.

`strategy.py` gathers each step's `offers.py` from three proposers: `forced_text.py`, `ngram_lookup.py` and
`draft_proposer.py`. The last one runs a smaller model (`draft_passes.py`), and measures how often that model
is right (`draft_odds.py`) and what it costs (`draft_costs.py`).
"""
