"""A strict stand-in for `torch.cuda`, on which the class `Cuda` runs without a card.

Its tensors are on "cpu", where the interpreter runs the kernels, or on "meta", where they have no memory and
the kernels go to a stub of the driver. Each call is bound against the signature of the real one. Work runs at
once, but the host sees it as late as CUDA allows: a copy to pinned memory arrives only when it is waited for.

This follows CUDA's and torch's documented rules. It is no evidence of what a driver does.
"""

import inspect
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from shoal.worker.kernels.triton import devices
from tests.worker.kernels.triton.checkers.capture import Capture, CudaFault
from tests.worker.kernels.triton.checkers.stub_libcuda import CARDS

_FIRST_DEVICE_ADDRESS = 1 << 56  # above all of the host's, which lets the stub tell them apart
_MEMORY_BYTES = 8 << 30
_NOT_ARRIVED = 0x55  # each byte of a copy that is still on its way


class _Stream:
    def __init__(self, card):
        self._card, self.cuda_stream = card, id(self)

    def synchronize(self):
        self._card.wait("Stream.synchronize")


class _Event:
    def __init__(self, card, is_timed):
        self._card, self._is_timed = card, is_timed
        self._position = 0  # An event that was never recorded waits for nothing.

    def elapsed_time(self, end_event):
        """Each piece of work takes a millisecond."""
        if not all(each._is_timed and each.query() for each in (self, end_event)):
            raise CudaFault("only events that were made for timing, and have happened, have a time")
        return float(end_event._position - self._position)

    def record(self, stream=None):
        self._card.refuse_in_capture("an event that the host can wait for")
        self._position = self._card.queued

    def synchronize(self):
        self._card.wait("Event.synchronize", self._position)

    def query(self):
        self._card.refuse_in_capture("Event.query")
        return self._position <= self._card.finished


class _Graph:
    def __init__(self, card):
        self._card, self.capture = card, None

    def replay(self):
        self._card.refuse_in_capture("a replay")
        self._card.queue()
        self._card.replays += 1
        self.capture.replay()


class SimulatedCard:
    """`waits` counts the times that the host has waited for the device, and `replays` the graphs run."""

    def __init__(self, place, processors=None, on_pin=lambda tensor: None):
        self._place, self._processors, self._on_pin = torch.device(place), processors, on_pin
        self._capability = 90
        self.waits = self.replays = self.queued = self.finished = 0
        self._default_stream = self._stream = self._busy_stream = _Stream(self)
        self._on_arrival, self._capture = deque(), None
        self._pinned, self._loaded = weakref.WeakSet(), set()

    def become(self, capability):
        """Triton keeps what it knows of a card by its number, so the capability serves as that too."""
        self._capability = capability

    def install(self, patch):
        """`patch` is a pytest.MonkeyPatch. A call that is not listed here fails, as torch finds no card."""
        stand_ins = {
            "is_available": lambda: True,
            "current_device": lambda: self._capability,
            "set_device": self._check_device,
            "get_device_capability": lambda device: divmod(self._capability, 10),
            "get_device_properties": self._properties,
            "mem_get_info": lambda device: (_MEMORY_BYTES, _MEMORY_BYTES),
            "memory_reserved": lambda device: 0,
            "get_per_process_memory_fraction": lambda device: 1.0,
            "synchronize": lambda device: self.wait("torch.cuda.synchronize"),
            "empty_cache": lambda: self.refuse_in_capture("torch.cuda.empty_cache"),
            "current_stream": lambda device: self._stream,
            "is_current_stream_capturing": lambda: self._capture is not None,
            "stream": self._on_stream,
            "graph_pool_handle": lambda: (0, id(object())),
            "graph": self._capturing,
            "Stream": lambda **_: _Stream(self),
            "Event": lambda enable_timing, **_: _Event(self, enable_timing),
            "CUDAGraph": lambda **_: _Graph(self),
        }
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, _with_signature_of(getattr(torch.cuda, name), stand_in))
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):  # Triton prefers it, and only CUDA builds have it.
            patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: self._stream.cuda_stream)
        for name in ("empty", "zeros"):
            patch.setattr(torch, name, partial(self._allocate, getattr(torch, name)))
        copy, kernels = (
            torch.Tensor.copy_,
            InterpretedFunction if self._place.type == "cpu" else triton.JITFunction,
        )
        patch.setattr(
            torch.Tensor, "copy_", lambda *each, **more: self._copy(copy, *each, **more), raising=False
        )
        run = kernels.run
        patch.setattr(kernels, "run", lambda *each, **more: self._launch(run, *each, **more))
        if self._place.type == "meta":  # Such a tensor has its offset for an address.
            offset = torch.Tensor.data_ptr
            patch.setattr(
                torch.Tensor, "data_ptr", lambda each: offset(each) + _FIRST_DEVICE_ADDRESS * each.is_meta
            )
        else:  # The interpreter needs no driver.
            patch.setattr(
                triton.runtime.driver,
                "_active",
                SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", self._capability, 32)),
            )

    def queue(self, on_arrival=None):
        if self._stream is not self._busy_stream and self.finished < self.queued:
            raise CudaFault("work goes to one stream while another is busy, so nothing orders the two")
        self._busy_stream = self._stream
        self.queued += 1
        if on_arrival:
            self._on_arrival.append((self.queued, on_arrival))

    def wait(self, what, position=None):
        self.refuse_in_capture(what)
        self.waits += 1
        self.finished = max(self.finished, self.queued if position is None else position)
        while self._on_arrival and self._on_arrival[0][0] <= self.finished:
            self._on_arrival.popleft()[1]()

    def refuse_in_capture(self, what):
        if self._capture is not None:
            raise CudaFault(f"{what} is not allowed during a capture")

    def _check_device(self, device):
        assert device in (None, self._capability) or torch.device(device) == self._place, device

    def _properties(self, device):
        self._check_device(device)
        card, (major, minor) = CARDS[self._capability], divmod(self._capability, 10)
        sizes = {"multi_processor_count": self._processors or card.processors, "total_memory": _MEMORY_BYTES}
        return SimpleNamespace(name=f"simulated {card.name}", major=major, minor=minor, **sizes)

    @contextmanager
    def _on_stream(self, stream):
        before, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = before

    @contextmanager
    def _capturing(self, cuda_graph, pool, stream, capture_error_mode, **_):
        assert capture_error_mode in ("global", "thread_local", "relaxed"), capture_error_mode
        if stream is self._default_stream or cuda_graph.capture is not None:
            raise CudaFault("a capture needs a new graph, and a stream other than the default one")
        self.wait("a capture")
        self._capture = cuda_graph.capture = Capture(self._place)
        try:
            with self._on_stream(stream or _Stream(self)), self._capture:
                yield
        finally:
            self._capture = None

    def _allocate(self, allocate, *arguments, pin_memory=False, **keywords):
        if pin_memory:
            self.refuse_in_capture("pinning memory")
        tensor = allocate(*arguments, **keywords)
        if pin_memory:
            self._pinned.add(tensor.untyped_storage())
            self._on_pin(tensor)
        return tensor

    def _copy(self, copy, target, source, non_blocking=False):
        is_upload, is_download = (
            isinstance(each, torch.Tensor) and each.untyped_storage() in self._pinned
            for each in (source, target)
        )
        if is_upload == is_download:
            return copy(target, source, non_blocking)
        self.refuse_in_capture("a copy between the host and the device")
        sent = torch.zeros_like(source, device="cpu") if source.is_meta else source.clone()
        if is_upload:
            self.queue(partial(_check_unchanged, source, sent))
            copy(target, source)
        else:
            self.queue(partial(copy, target, sent))
            target.reshape(-1).view(torch.uint8).fill_(_NOT_ARRIVED)
        if not non_blocking:
            self.wait("a blocking copy")
        return target

    def _launch(self, run, function, *arguments, **keywords):
        variant = _variant(function, arguments, keywords)
        if self._capture is None:
            self._loaded.add(variant)
            self.queue()
            return run(function, *arguments, **keywords)
        if variant not in self._loaded:
            raise CudaFault(f"{function.fn.__name__} would be compiled during a capture")
        self._capture.add(partial(run, function), arguments, keywords)
        return run(function, *arguments, **keywords) if self._place.type == "meta" else None


def _with_signature_of(real, stand_in):
    """The stand-in gets every parameter by the name that the real one has for it."""
    constructor = "__new__" if "__new__" in getattr(real, "__dict__", ()) else "__init__"
    is_class = inspect.isclass(real)
    signature = inspect.signature(partial(getattr(real, constructor), None) if is_class else real)

    def call(*arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return stand_in(**bound.arguments)

    return call


def _check_unchanged(pinned, sent):
    if not torch.equal(pinned, sent):
        raise CudaFault("pinned memory was written while a copy from it may not have run yet")


def _variant(function, arguments, keywords):
    """What a kernel is compiled for: its constants, its options, and its tensors' types and alignments."""
    named = dict(zip(function.arg_names, arguments, strict=False)) | keywords
    kinds = function.fn.__annotations__

    def describe(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        if isinstance(value, tuple) and kinds.get(name) is not tl.constexpr:
            return tuple(describe(name, each) for each in value)
        return value if kinds.get(name, tl.constexpr) is tl.constexpr else type(value)

    return function.fn, *(describe(name, value) for name, value in named.items() if name != "grid")


def serve_on_simulated_card(patch):
    """Has the back end open `Cuda` where it would open the interpreter. Returns the card."""
    card = SimulatedCard("cpu", processors=1)
    card.install(patch)
    patch.setattr(devices, "Interpreter", lambda threads: devices.Cuda("cpu"))
    return card
