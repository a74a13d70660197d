"""Checks that this machine computes rightly: in full for `shoal doctor`, and briefly before a worker joins.

`trials` are small computations with random weights. `checks` runs each on the chosen back end and on
`reference`, inside a `check_process` that may crash or hang. `examination` runs them all and reaches a
verdict, and `start_up` runs those that matter to one model.
"""
