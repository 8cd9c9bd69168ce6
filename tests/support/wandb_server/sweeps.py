"""GraphQL operations of `wandb agent`. The sweep has fixed trials, and makes each run as it hands it out."""

import json
from dataclasses import dataclass, field

from .runs import ENTITY, connection
from .store import StoredRun


@dataclass
class Sweep:
    project: str
    config: dict  # As in a sweep's YAML file. Only `program` and `command` matter.
    trials: list  # Each one's values.
    name: str = "sweep1"
    runs: list = field(default_factory=list)  # The ids of those that have been handed out.
    to_stop: set = field(default_factory=set)

    @property
    def path(self):
        return f"{ENTITY}/{self.project}/{self.name}"


class SweepOperations:
    """Needs `store` and `sweep`."""

    def SweepWithRuns(self, query, variables):
        sweep = {"id": self.sweep.name, "config": json.dumps(self.sweep.config), "runs": connection([])}
        return {"project": {"sweep": sweep}}

    def CreateAgent(self, query, variables):
        return {"createAgent": {"agent": {"id": "agent1"}}}

    def Heartbeat(self, query, variables):
        sweep, running = self.sweep, json.loads(variables["runState"])
        commands = [{"type": "stop", "run_id": run} for run in running if run in sweep.to_stop]
        if not running and len(sweep.runs) < len(sweep.trials):
            args = {key: {"value": value} for key, value in sweep.trials[len(sweep.runs)].items()}
            sweep.runs.append(name := f"trial{len(sweep.runs)}")
            key = ENTITY, sweep.project, name
            given = {"sweep": sweep.name, "displayName": f"sunny-{name}", "config": json.dumps(args)}
            self.store.runs[key] = StoredRun(f"run{len(self.store.runs)}", *key, attributes=given)
            commands.append({"type": "run", "run_id": name, "program": sweep.config["program"], "args": args})
        return {"agentHeartbeat": {"agent": {"id": "agent1"}, "commands": json.dumps(commands)}}
