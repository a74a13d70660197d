"""Attention over the paged KV cache.

`cache_writes` stores a step's K and V, in the pages that `page_tables` lists. On the host, `plan` divides the
step into work items, in the sizes that `tilings` chooses. `paged` runs those, and `merge` joins the results
of tiles that were split.
"""
