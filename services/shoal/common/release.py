"""Which release of Shoal a service is, so that services of two releases can tell what to expect.

A scheduler works with tokenizers and workers of its own release and of the one before. A tokenizer or a
worker refuses a scheduler whose protocol is earlier than its own. So an upgrade replaces the scheduler first.
"""

from importlib.metadata import version

from shoal.v1.cluster_pb2 import Release

# Raise the protocol with any change to cluster.proto that an earlier scheduler would get wrong.
THIS_RELEASE = Release(version=version("shoal"), protocol=2)
FIRST_RELEASE = Release(version="0.1.0", protocol=0)  # Its services send no Release.


def release_of(named: Release) -> Release:
    return named if named.version else FIRST_RELEASE
