from support.commands import task_of_step


def as_task(monkeypatch, rank, ranks, **more):
    for name, value in task_of_step(rank, ranks, **more).items():
        monkeypatch.setenv(name, value)
