"""Real processes joined by gloo on loopback, which run the functions that tests hand them."""

import datetime
import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist
from quick_interpreter import speed_up

WORLD = 3
_PATIENCE = 240  # seconds; a hang fails its test


def _join(rank, world, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    torch.set_num_threads(1)
    speed_up()
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, world, rank)


def _seeded(function, *args):
    torch.manual_seed(0)  # every rank makes the same tensors, and takes its own part
    return function(*args)


class Ranks:
    """Starts on first use, and again after a failure, which may leave a rank in a collective."""

    def __init__(self, new_folder, world=WORLD):
        self.new_folder, self.world, self.pools = new_folder, world, []

    def run(self, function, *args):
        """Return what `function(*args)` returns on each rank."""
        if not self.pools:
            spawn, store = multiprocessing.get_context("spawn"), self.new_folder() / "store"
            self.pools = [
                ProcessPoolExecutor(1, spawn, _join, (at, self.world, store))
                for at in range(self.world)
            ]
        futures = [pool.submit(_seeded, function, *args) for pool in self.pools]
        try:
            done, _ = wait(futures, _PATIENCE, FIRST_EXCEPTION)
            for future in done:
                future.result()
            return [future.result(0) for future in futures]
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self.pools = []


def own_ranks(world):
    """Return a fixture of ranks for one module, whose tests leave their processes changed."""

    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"), world)
        yield ranks
        ranks.stop()

    return fixture
