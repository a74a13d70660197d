"""A native thread that ends the process unless Python keeps winding it up.

Nothing simpler will do. A Python thread needs the GIL, which a hung thread may hold. A timer, such as
faulthandler's, would fire as soon as a frozen process thawed. And a second process cannot kill the first
process of a container.
"""

import ctypes
import math
import select
import threading

from llvmlite import binding

_TICK_SECONDS = 0.25
_LAST_WORDS_BYTES = 512  # POSIX writes this much to a pipe at once

# In C:  do usleep(tick); while (--ticks_left > 0);
#        if (poll(stderr, 1, 0) > 0) write(2, last_words, strlen(last_words));
#        _exit(1);
_PROGRAM = f"""
@ticks_left = global i64 0
@last_words = global [{_LAST_WORDS_BYTES} x i8] zeroinitializer
@stderr_poll = global {{ i32, i16, i16 }} {{ i32 2, i16 {select.POLLOUT}, i16 0 }}

declare i32 @usleep(i32)
declare i32 @poll(ptr, i64, i32)
declare i64 @strlen(ptr)
declare i64 @write(i32, ptr, i64)
declare void @_exit(i32)

define void @count_down() {{
  br label %tick
tick:
  call i32 @usleep(i32 {int(_TICK_SECONDS * 1e6)})
  %before = atomicrmw sub ptr @ticks_left, i64 1 monotonic
  %wound = icmp sgt i64 %before, 1
  br i1 %wound, label %tick, label %expired
expired:
  %ready = call i32 @poll(ptr @stderr_poll, i64 1, i32 0)
  %writable = icmp sgt i32 %ready, 0
  br i1 %writable, label %speak, label %exit
speak:
  %length = call i64 @strlen(ptr @last_words)
  call i64 @write(i32 2, ptr @last_words, i64 %length)
  br label %exit
exit:
  call void @_exit(i32 1)
  unreachable
}}
"""


class DeadMansSwitch:
    """It is written in LLVM's language because that compiles in milliseconds, where Numba takes a second."""

    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(_PROGRAM), machine)
        engine.finalize_object()
        self._ticks_left = ctypes.c_int64.from_address(engine.get_global_value_address("ticks_left"))
        self._last_words = (ctypes.c_char * _LAST_WORDS_BYTES).from_address(
            engine.get_global_value_address("last_words")
        )
        count_down = ctypes.CFUNCTYPE(None)(engine.get_function_address("count_down"))
        engine.detach()  # The code must outlive every Python object, as the thread runs until the exit.
        self._ticks_left.value = 2**62
        threading.Thread(target=count_down, name="dead man's switch", daemon=True).start()

    def wind_up(self, seconds: float, last_words: str) -> None:
        """Seconds in which the process is frozen do not count. The words go to stderr, if it takes them."""
        self._ticks_left.value = math.ceil(seconds / _TICK_SECONDS)
        self._last_words.value = last_words.encode()[: _LAST_WORDS_BYTES - 1]
