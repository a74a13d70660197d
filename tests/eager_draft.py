"""A worker whose draft model runs in every step, however slow or busy the machine is.

Start one with `Cluster(..., worker={"module": "tests.eager_draft", "draft_model": ...})`.
"""


def plant():
    """Runs once the worker has set its threads, which numerical libraries read as they are imported."""
    from shoal.worker.engine.speculation import draft_proposer
    from shoal.worker.engine.step_times import StepTimes
    from shoal.worker.runner import model_runner
    from tests.worker.engine.fake_draft import NoCosts

    draft_proposer.DraftCosts = NoCosts
    model_runner.time_cpu_steps = lambda *_: StepTimes.linear(1000)


if __name__ == "__main__":
    from shoal.cli.main import main
    from shoal.worker import main as worker

    prepare = worker.prepare_process
    worker.prepare_process = lambda settings: (prepare(settings), plant())
    main()
