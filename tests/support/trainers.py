"""Small training programs, each for two processes on loopback."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from shardencode import Dataset, Loader
from shardencode.errors import UsageError
from support.commands import finish
from support.servers import free_ports

EPOCHS, SAVED_AT, KILLED_AT = 3, 9, 11


def on_two_ranks(program, *arguments):
    """The exit codes."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0]), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    context, processes = multiprocessing.get_context("forkserver"), []
    for rank in "01":
        env = {**os.environ, **group, "RANK": rank, "LOCAL_RANK": rank}
        processes.append(context.Process(target=_as_rank, args=(env, os.getcwd(), program, arguments)))
        processes[-1].start()
    try:
        return [finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()


def _as_rank(env, folder, program, arguments):
    os.environ.update(env)
    os.chdir(folder)
    program(*arguments)


def _model():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    return model, torch.optim.AdamW(model.parameters(), 0.1)


def _train(loader, model, optimizer, backward, save, name, is_killed):
    steps = 0
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            backward((model(batch["v"])[:, 0] - torch.tensor(batch["n"]) / 100).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            if is_killed and steps == SAVED_AT:
                save()
            if is_killed and steps == KILLED_AT:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    torch.save((steps, [*model.parameters()]), f"{name}-{dist.get_rank()}.pt")


def with_ddp(output, names):
    loaders = [Loader(output, 4, num_workers=len(name) % 3) for name in names]  # Before there is a process group.
    dist.init_process_group("gloo")
    for name, loader in zip(names, loaders, strict=True):
        model, optimizer = _model()
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if name == "resumed":
            for part, state in torch.load("checkpoint.pt").items():
                parts[part].load_state_dict(state)

        def save(parts=parts):
            if dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")

        model = torch.nn.parallel.DistributedDataParallel(model)
        _train(loader, model, optimizer, torch.Tensor.backward, save, name, name == "killed")
    dist.destroy_process_group()


def with_accelerate(output, names):
    from accelerate import Accelerator

    for name in names:
        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(*_model(), Loader(output, 4))
        accelerator.register_for_checkpointing(loader)
        if name == "resumed":
            accelerator.load_state("checkpoint")

        def save(accelerator=accelerator):
            accelerator.save_state("checkpoint")

        _train(loader, model, optimizer, accelerator.backward, save, name, name == "killed")
    dist.destroy_process_group()


def read_in_every_way(output):
    """Writes the numbers that this rank got in each way."""
    from accelerate import Accelerator, DataLoaderConfiguration

    early, seen = Dataset(output), {}
    Accelerator(cpu=True)
    rank = dist.get_rank()
    for method in ("fork", "forkserver"):
        samples = DataLoader(early, batch_size=None, num_workers=1, multiprocessing_context=method)
        seen[f"made early, {method}"] = [sample["n"] for sample in samples]

    def prepared(dataset, dispatch):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        return accelerator.prepare(DataLoader(dataset, 4, collate_fn=dataset.collate))

    for dispatch in (None, False):
        batches = prepared(Dataset(output, seed=1), dispatch)
        assert len(batches) == 7
        seen[f"prepared, {dispatch}"] = [row.tolist() for batch in batches for row in batch["v"]]
    with pytest.raises(UsageError, match="a second time"):
        list(prepared(Dataset(output, rank=rank, world_size=2), None))
    with pytest.raises(UsageError, match="the same seed"):
        list(prepared(Dataset(output, seed=rank), False))
    if rank == 0:
        iter(Loader(output, 4, seed=0))
    dist.barrier()
    if rank == 1:
        with pytest.raises(UsageError, match="seed=1 and another's has 0"):
            iter(Loader(output, 4, seed=1))
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
