"""Which workers may join the cluster, and which have joined."""
