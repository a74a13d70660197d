import sys

from shoal.worker.parallel.follower import main

main(*map(int, sys.argv[1:]))
