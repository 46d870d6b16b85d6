"""Stand-in machines for `gpu_check`, which its child processes import."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass, field
from unittest import mock

from benchmarks.gpu_check import Machine
from tests.stand_in import StandIn


@dataclass
class StandInMachine(Machine):
    """`troubles` maps a (workload, opt_level) to what befalls its launches."""

    troubles: dict = field(default_factory=dict)
    torch_device = "cpu"

    @contextlib.contextmanager
    def opened(self, case):
        no_warm_up = mock.patch("benchmarks.gpu_cases.WARM_UP", 0)  # Each run is a simulation.
        with StandIn("90", late=len(str(case))) as gpu, no_warm_up:
            trouble = self.troubles.get((case.workload, case.opt_level))
            if trouble == "hang":
                gpu._run = lambda launch: time.sleep(600)
            elif trouble == "crash":
                gpu._run = lambda launch: os.kill(os.getpid(), signal.SIGKILL)
            elif trouble == "fault":
                gpu.refuse["launch"] = 700  # An illegal address.
            elif trouble == "wrong":
                gpu.simulate = False
            yield
        waits = [ptx for ptx in gpu._modules.values() if "mbarrier.try_wait" in ptx]
        assert all(("%globaltimer" in ptx) == (case.step != "time") for ptx in waits)
        assert not waits or case.opt_level in (3, None)
