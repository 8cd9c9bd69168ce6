"""`python bare_batches.py WRITES SERIES...` sends points to MLflow, and prints its loop's seconds."""

import os
import random
import sys
import time

from mlflow import MlflowClient
from mlflow.entities import Metric

if __name__ == "__main__":
    client = MlflowClient()
    experiment = client.get_experiment_by_name(os.environ["BENCHMARK_PROJECT"])
    run = client.create_run(experiment.experiment_id).info.run_id
    now = int(time.time() * 1000)
    steps = range(19, 20 * int(sys.argv[1]), 20)
    metrics = [Metric(name, random.random(), now + step, step) for step in steps for name in sys.argv[2:]]
    began = time.monotonic()
    for first in range(0, len(metrics), 1000):
        client.log_batch(run, metrics=metrics[first : first + 1000])
    print(time.monotonic() - began)
    client.set_terminated(run)
