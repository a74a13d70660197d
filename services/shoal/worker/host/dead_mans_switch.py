"""A native thread that ends the process unless Python keeps resetting its countdown.

The simpler ways all fail. A Python thread needs the GIL, which a hung thread may hold. A timer, such as
faulthandler's, would fire as soon as a frozen process thawed. And a second process cannot kill the first
process of a container.
"""

import ctypes
import math
import select
import threading

from llvmlite import binding

_TICK_SECONDS = 0.25
_MESSAGE_BYTES = 512  # POSIX writes this much to a pipe at once

# In C:  do usleep(tick); while (--ticks_left > 0);
#        if (poll(stderr, 1, 0) > 0) write(2, message, strlen(message));
#        _exit(1);
_PROGRAM = f"""
@ticks_left = global i64 0
@message = global [{_MESSAGE_BYTES} x i8] zeroinitializer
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
  %running = icmp sgt i64 %before, 1
  br i1 %running, label %tick, label %expired
expired:
  %ready = call i32 @poll(ptr @stderr_poll, i64 1, i32 0)
  %writable = icmp sgt i32 %ready, 0
  br i1 %writable, label %report, label %exit
report:
  %length = call i64 @strlen(ptr @message)
  call i64 @write(i32 2, ptr @message, i64 %length)
  br label %exit
exit:
  call void @_exit(i32 1)
  unreachable
}}
"""


class DeadMansSwitch:
    """The thread's code is LLVM IR because that compiles in milliseconds, where Numba takes a second."""

    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(_PROGRAM), machine)
        engine.finalize_object()
        self._ticks_left = ctypes.c_int64.from_address(engine.get_global_value_address("ticks_left"))
        message_type = ctypes.c_char * _MESSAGE_BYTES
        self._message = message_type.from_address(engine.get_global_value_address("message"))
        count_down = ctypes.CFUNCTYPE(None)(engine.get_function_address("count_down"))
        engine.detach()  # The code must outlive every Python object, as the thread runs until the exit.
        self._ticks_left.value = 2**62
        threading.Thread(target=count_down, name="dead man's switch", daemon=True).start()

    def reset(self, seconds: float, message: str) -> None:
        """Exits after `seconds`, not counting time frozen. `message` then goes to stderr, if writable."""
        self._ticks_left.value = math.ceil(seconds / _TICK_SECONDS)
        self._message.value = message.encode()[: _MESSAGE_BYTES - 1]
