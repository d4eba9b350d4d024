"""Running a function in a process of its own, which starts with the libraries imported."""

import multiprocessing

from twotower.local.scheduler import LIBRARIES

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([*LIBRARIES, "pymilvus", "polars", "pytest", "hypothesis"])


def in_a_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode
