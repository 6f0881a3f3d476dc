"""Threads that share rules and a program, and a fork among them."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rewritelang
from rewritelang.threads import exclusive
from tests.fx_backend.helpers import Model, exported

STD = rewritelang.load("std")


@pytest.fixture(scope="module")
def program():
    def function(_, x):
        for _ in range(4):
            y = x * 1
            x = torch.rsub((y * torch.sigmoid(y)).t()[1:].t(), 1, alpha=2)
        return x

    return exported(Model(function), torch.ones(3, 8))


def everything(program):
    result = STD.apply(program, verify=False).model
    found = rewritelang.find("x * 1", program), rewritelang.show(program, "sigmoid", nth=1)
    return str(result), *map(str, found), str(STD.explain(program, "fuse_silu"))


def test_each_thread_gets_what_one_alone_does(program):
    wanted, interval = everything(program), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(everything, [program] * 24)) == {wanted}
    finally:
        sys.setswitchinterval(interval)


def test_a_child_can_rewrite_though_another_thread_held_the_lock(program):
    held, forking = threading.Event(), threading.Event()

    def hold():
        with exclusive:
            held.set()
            forking.wait(0.2)

    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(
        target=everything, args=[program], daemon=True
    )
    child.start()
    forking.set()
    child.join(60)
    assert child.exitcode == 0
