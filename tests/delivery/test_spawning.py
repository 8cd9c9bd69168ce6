import os
import signal
import subprocess
import threading

from d2_tracking.delivery.supervisor import spawn
from tests.support.waiting import wait_for


def test_workers_forked_meanwhile_do_not_hold_a_program_up(start):
    def main(gate):
        outputs, workers = [], []

        def run_programs():
            for _ in range(30):
                outputs.append(spawn(["echo"], stdout=subprocess.PIPE).communicate()[0])

        threading.Thread(target=run_programs, daemon=True).start()
        while len(outputs) < 30 and len(workers) < 20:
            workers.append(os.fork() or signal.pause())
        try:
            wait_for(lambda: outputs == [b"\n"] * 30, "the programs")
        finally:
            for worker in workers:
                os.kill(worker, signal.SIGKILL)

    start.function(main).wait()
