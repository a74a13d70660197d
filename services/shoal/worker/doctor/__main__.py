import sys

from shoal.worker.doctor.check_process import serve

serve(int(sys.argv[1]))
