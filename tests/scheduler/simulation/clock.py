"""An event loop without sockets, whose clock jumps to the next timer. Its tasks die with their process."""

import asyncio
import contextvars
from collections import defaultdict

_PROCESS = contextvars.ContextVar("process", default=None)


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now, self.errors = 1_000.0, []
        self._selector = self
        self._tasks_of = defaultdict(dict)  # in the order of their creation, so that a seed repeats
        self.set_task_factory(self._make_task)
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def select(self, timeout):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return []

    def as_process(self, process, function, *arguments):
        """Tasks that the call starts, and theirs, belong to that process."""
        context = contextvars.copy_context()
        context.run(_PROCESS.set, process)
        return context.run(function, *arguments)

    def tasks_of(self, process):
        return list(self._tasks_of[process])

    def kill(self, process):
        for task in self.tasks_of(process):
            task.cancel()

    def _make_task(self, loop, coroutine, **options):
        task, tasks = asyncio.Task(coroutine, loop=loop, **options), self._tasks_of[_PROCESS.get()]
        tasks[task] = None
        task.add_done_callback(tasks.pop)
        return task

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
