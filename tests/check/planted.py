"""Parts with planted faults."""

import os
import time

from cubit_jax.check.parts import Result


def act(wait_for_turn, how, turn=False):
    began = time.time()
    print("noise on standard output")
    if turn:
        ready = time.time()
        wait_for_turn()
        spans = [(began, ready), (time.time(), time.sleep(0.2) or time.time())]
    else:
        spans = [(began, time.sleep(0.5) or time.time())]
    if how == "raise":
        raise RuntimeError("planted")
    if how == "abort":
        os.abort()
    if how == "hang":
        time.sleep(1000)
    return Result("pass", how, {"spans": spans})
