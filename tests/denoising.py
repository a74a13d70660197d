"""Block diffusion the slow way: no cache, and every block in full."""


def denoise(propose, prompt, count, size, mask_id, threshold=0.95, edit_threshold=None, max_edit_passes=16):
    """`propose(tokens, number of the pass)` gives a (token, confidence) for each place of the last block."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        start = len(tokens) // size * size
        free = range(len(tokens), start + size)
        tokens += [mask_id] * len(free)
        still_open, passes, edit_passes = list(free), 0, 0
        while still_open or (edit_threshold is not None and edit_passes < max_edit_passes):
            proposed = dict(enumerate(propose(tokens, passes), start))
            passes, edit_passes = passes + 1, edit_passes + (not still_open)
            chosen = [at for at in still_open if proposed[at][1] > threshold]
            if still_open and not chosen:
                chosen = [sorted(still_open, key=lambda at: -proposed[at][1])[0]]
            if edit_threshold is not None:
                differing = [at for at in free if at not in still_open and proposed[at][0] != tokens[at]]
                chosen += [at for at in differing if proposed[at][1] > edit_threshold]
            if not chosen:
                break
            for at in chosen:
                tokens[at] = proposed[at][0]
            still_open = [at for at in still_open if at not in chosen]
    return tokens[len(prompt) :][:count]
