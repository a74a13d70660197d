"""A card of any size, on which the real runner and the real `Cuda` class start real models.

Its tensors are on torch's meta device, so they have sizes and no values. Each one takes a block from the
model of torch's allocator for as long as it lives. Triton's kernels allocate nothing, and are only queued.
"""

import json
import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from shoal.checkpoint import quantized_matrix
from shoal.checkpoint.quantized_matrix import GroupValues, QuantizedMatrix
from shoal.checkpoint.weights import RandomWeights
from shoal.common.settings import WorkerSettings
from shoal.models.declarations import list_matrices
from shoal.models.parameters import Role
from shoal.worker.host.card_memory import LIBRARY_BYTES
from shoal.worker.kernels.reference import packed_codes, weights
from shoal.worker.kernels.triton.backend import TritonBackend
from shoal.worker.kernels.triton.devices import Cuda
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.parallel.leader import Leader
from shoal.worker.runner import device, model_runner
from shoal.worker.runner.limits import most_rows
from tests.quantized import FORMS
from tests.worker.kernels.triton.memory.allocator import MIB, CachingAllocator

CONTEXT_BYTES = 520 * MIB


class MeteredCard(TorchDispatchMode):
    def __init__(self, total, patch, folder):
        super().__init__()
        self.total, self._patch, self.folder = total, patch, folder
        self.others = 0  # what other processes hold
        self.weights_reserved = 0  # what the allocator had when the last weights were in
        self._outside_torch, self._fraction, self._storages = CONTEXT_BYTES, 1.0, set()
        self.allocator = CachingAllocator(self._room)
        self.queue = deque(maxlen=10_000)  # the launches that read or write the host's memory
        self._interpret = InterpretedFunction.run
        self._replace_cuda()
        self._skip_the_values_of_weights()

    @property
    def held(self):
        """By this process."""
        return self._outside_torch + self.allocator.reserved

    @property
    def most_held(self):
        return self._outside_torch + self.allocator.most_reserved

    def open(self, config, form=None, **settings):
        """A runner whose matrices have this quantized form, apart from tables and routers."""
        (self.folder / "config.json").write_text(json.dumps(config))
        self._patch.setattr(model_runner, "RandomWeights", partial(_ShapesOfWeights, form))
        self._patch.setattr(model_runner, "with_cache_type", lambda spec, settings, is_quantized: settings)
        self._patch.setattr(device, "choose_device", lambda _: "meta")
        self._patch.setattr(device, "open_backend", _open_backend)
        settings = WorkerSettings(random_weights=True, device="meta", **settings)
        return model_runner.ModelRunner(self.folder, settings, self._open_device)

    def restart(self):
        """For a new process, once the last one's runner is gone."""
        self.allocator.empty_cache()
        assert self.allocator.reserved == 0
        self._outside_torch = CONTEXT_BYTES

    def _open_device(self, spec, settings):
        def start(*arguments):
            self.weights_reserved = self.allocator.reserved
            type(opened()).start(opened(), *arguments)

        made = device.Device(spec, settings) if settings.tensor_parallel == 1 else self._lead(spec, settings)
        opened, made.start = weakref.ref(made), start
        return made

    def _lead(self, spec, settings):
        """Rank 0, whose other ranks are not there."""

        def all_gather(outputs, own):
            own.new_empty(len(outputs), *own.shape)  # torch has NCCL gather into a flat copy.

        collectives = {"all_reduce": lambda x: None, "all_gather": all_gather}
        for name, call in (collectives | {"get_world_size": lambda: settings.tensor_parallel}).items():
            self._patch.setattr(torch.distributed, name, call)
        self._patch.setattr("atexit.register", lambda _: None)
        alone = SimpleNamespace(ask=lambda own, *call: [own()], tell=lambda *call: None)
        every = [settings] * settings.tensor_parallel
        return Leader(
            spec, SimpleNamespace(steps=alone, checks=alone, rank_settings=every, together=nullcontext)
        )

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if operation.is_view:
            return result
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, torch.Tensor) and each.is_meta:
                storage = each.untyped_storage()
                if storage.nbytes() and storage._cdata not in self._storages:
                    weakref.finalize(storage, self._free, storage._cdata, self._allocate(storage))
        return result

    def _allocate(self, storage):
        block = self.allocator.allocate(storage.nbytes())
        self._storages.add(storage._cdata)
        return block

    def _free(self, key, block):
        self._storages.remove(key)
        self.allocator.free(block)

    def _room(self):
        return min(self.total - self.others - self._outside_torch, int(self._fraction * self.total))

    def _replace_cuda(self):
        properties = SimpleNamespace(name="simulated", multi_processor_count=132, major=9, minor=0)
        calls = {
            "set_device": lambda place: None,
            "synchronize": lambda: None,
            "get_device_properties": lambda place: properties,
            "mem_get_info": lambda place: (self.total - self.others - self.held, self.total),
            "memory_reserved": lambda place: self.allocator.reserved,
            "get_per_process_memory_fraction": lambda place: self._fraction,
            "set_per_process_memory_fraction": lambda fraction, place: setattr(self, "_fraction", fraction),
            "empty_cache": self.allocator.empty_cache,
            "Stream": object,
            "graph_pool_handle": object,
            "CUDAGraph": _Graph,
            "stream": self._on_stream,
            "graph": self._capturing,
        }
        for name, call in calls.items():
            self._patch.setattr(torch.cuda, name, call)
        zeros = torch.zeros
        self._patch.setattr(torch, "zeros", lambda *size, pin_memory=False, **more: zeros(*size, **more))
        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
        self._patch.setattr(triton.runtime, "driver", driver)
        self._patch.setattr(InterpretedFunction, "run", lambda *given, **named: self._launch(*given, **named))

    def _launch(self, kernel, *arguments, **options):
        self._outside_torch = CONTEXT_BYTES + LIBRARY_BYTES  # The libraries take their whole allowance.
        if any(isinstance(each, torch.Tensor) and each.is_cpu for each in arguments):
            self.queue.append(partial(self._interpret, kernel, *arguments, **options))

    @contextmanager
    def _on_stream(self, stream):
        before, self.allocator.stream = self.allocator.stream, stream
        yield
        self.allocator.stream = before

    @contextmanager
    def _capturing(self, graph, pool, stream, capture_error_mode):
        allocator = self.allocator
        allocator.empty_cache()  # as torch.cuda.graph does
        allocator.graphs[pool] += 1
        weakref.finalize(graph, lambda: allocator.graphs.update({pool: allocator.graphs[pool] - 1}))
        allocator.capturing = pool
        with self._on_stream(stream):
            yield
        allocator.capturing = None

    def _skip_the_values_of_weights(self):
        """The host gives no memory to an array that nothing writes."""

        def join(parts):
            return np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)

        def pack_bits(codes, bits):
            return np.empty((len(codes), codes.shape[1] * bits // 8), np.uint8)

        self._patch.setattr(weights, "join", join)
        self._patch.setattr(quantized_matrix, "join", join)
        self._patch.setattr(packed_codes, "_pack_bits", pack_bits)


class _Graph:
    def replay(self):
        """A replay allocates nothing."""


class _MetaCuda(Cuda):
    def __init__(self, layers):
        super().__init__("meta")
        self.layers = layers

    def upload(self, words, target):
        assert len(words) <= len(target)

    def download(self, words):
        return partial(np.zeros, words.shape, np.int32)

    def record(self, works):
        """For speed, a model of several layers records only a sample of the steps."""
        sample = [*works[: -1 : len(works) // 3 + 1], works[-1]]
        replays = super().record(works if self.layers == 1 else sample)
        return [replays[0]] * (len(works) - len(replays)) + replays


def _open_backend(spec, settings):
    options = KernelOptions(
        graphs=not settings.no_graphs, tuned=False, deterministic=settings.deterministic, dtype=settings.dtype
    )
    rows = most_rows(spec, settings, on_gpu=True)
    return TritonBackend(spec, _MetaCuda(len(spec.layers)), rows, options, ranks=settings.tensor_parallel)


class _ShapesOfWeights(RandomWeights):
    def __init__(self, form, spec, progress):
        super().__init__(spec, progress)
        self._form, self.is_quantized = form and FORMS[form], bool(form)
        for matrix in list_matrices(spec) if form else ():
            is_rounded = matrix.role in (Role.QKV, Role.OTHER) and not matrix.heads
            for weight, _ in matrix.parts if is_rounded else ():
                outputs, inputs = weight.shape
                row = inputs * self._form.coding.bits // 8 + 2 * inputs // self._form.group_size
                self.quantized_sizes[weight.name] = outputs * row

    def read(self, name):
        shape = self._parameters[name].shape
        if name not in self.quantized_sizes:
            return np.empty(shape, self._dtype) if len(shape) == 2 else np.zeros(shape, np.float32)
        coding, group_size, scale_type, *_ = self._form
        scales = GroupValues(np.zeros((shape[0], shape[1] // group_size), scale_type))
        codes = np.empty(shape, np.uint8)
        return QuantizedMatrix(codes=codes, coding=coding, group_size=group_size, scales=scales)
