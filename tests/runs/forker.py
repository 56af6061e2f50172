"""Runs the command line in forked processes, so that each start is not an import of PyTorch.

Reads a JSON list of jobs from a line of stdin, runs them at once, and prints their exit codes.
A job has "arguments" and "log", and may have "file_limit", or a "signal" to get after "steps"
steps of the code that handles files. Counting steps puts signals inside writes, on any machine.
"""

import json
import os
import resource
import sys
import tempfile
import warnings

import torch

import knowmat as km
from knowmat.cli import build_app, main
from knowmat.runs import cost

FILES = ("atomic.py", "tensor_file.py", "matrix_file.py", "store_index.py", "manifest.py")


def child(job):
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if limit := job.get("file_limit"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    steps = 0

    def count(frame, event, argument):
        nonlocal steps
        if event == "c_return" and frame.f_code.co_filename.endswith(FILES):
            steps += 1
            if steps == job["steps"]:
                os.kill(os.getpid(), job["signal"])

    if "steps" in job:
        sys.setprofile(count)
    try:
        main(job["arguments"])
    except SystemExit as stop:
        print(f"steps: {steps}", flush=True)
        os._exit(stop.code or 0)
    finally:
        os._exit(99)


def serve():
    cost.BUNDLE_COUNT = 4
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    build_app()
    with tempfile.TemporaryDirectory() as folder:
        km.compute(torch.nn.Linear(2, 2), torch.ones(2, 2), folder, progress=False)
    for line in sys.stdin:
        children = [os.fork() or child(job) for job in json.loads(line)]
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
        print(json.dumps(codes), flush=True)


if __name__ == "__main__":
    serve()
