"""The command, with an interpreter that hangs with the GIL held from one signal until another."""

import ctypes
import signal

HANG_SIGNAL, WAKE_SIGNAL = signal.SIGUSR1, signal.SIGUSR2

if __name__ == "__main__":
    from shoal.cli.main import main

    signal.signal(WAKE_SIGNAL, lambda *_: None)
    signal.signal(HANG_SIGNAL, lambda *_: ctypes.PyDLL(None).pause())
    main()
