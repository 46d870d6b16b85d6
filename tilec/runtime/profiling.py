"""Adds up, by source line, what the launches of a simulated run wasted."""

from __future__ import annotations

import linecache
from collections import defaultdict
from typing import TYPE_CHECKING

from tilec.runtime.devices import device
from tilec.runtime.errors import TileArgumentError

if TYPE_CHECKING:
    from tilec.sim.counters import Counters, Counts


class profile(device):
    """A simulator that adds up, by source line, the launches inside its `with` block.

    Args:
        name: "sim", or a simulated target such as "sim:sm_80".
        max_opt_level: Caps every kernel's `opt_level`.

    Attributes:
        lines: The `Counts` of each file and line.

    Example:
        ```python
        @ct.kernel
        def clear_evens(x):
            ct.scatter(x, 2 * ct.arange(128, dtype=ct.int32), 0)

        with ct.profile() as run:
            ct.launch(None, (1,), clear_evens, (np.ones(256, np.float32),))
        worst = max(run.lines.values(), key=lambda counts: counts.sectors)
        assert worst.sectors == 2 * worst.least_sectors
        ```
    """

    def __init__(self, name: str = "sim", *, max_opt_level: int = 3) -> None:
        super().__init__(name, max_opt_level=max_opt_level)
        if self.kind != "sim":
            hint = "choose sim, or a simulated target such as sim:sm_80"
            raise TileArgumentError(f"only the simulator can profile, not {name!r}", hint=hint)
        from tilec.sim.counters import Counts

        self.lines: dict[tuple[str, int], Counts] = defaultdict(Counts)

    def __enter__(self) -> profile:
        super().__enter__()
        return self

    @property
    def counters(self) -> Counters | None:
        """Those of the latest launch, which hands them over when it ends."""
        return self._latest

    @counters.setter
    def counters(self, counters: Counters | None) -> None:
        self._latest = counters
        for line, counts in counters.by_source_line.items() if counters else ():
            self.lines[line].add(counts)

    def report(self) -> str:
        """Show each line that reached global memory or met a bank conflict.

        Returns:
            A table of the sectors, the wasted sectors, the bank conflicts and the source of each.

        Example:
            ```python
            with ct.profile("sim:sm_80") as run:
                pass
            assert run.report().startswith("On sim:sm_80")
            ```
        """
        table = [f"On {self.name}:", "   sectors    wasted  bank conflicts  line"]
        for (filename, line), counts in sorted(self.lines.items()):
            if counts.sectors or counts.bank_conflicts:
                wasted = counts.sectors - counts.least_sectors
                figures = f"{counts.sectors:10}{wasted:10}{counts.bank_conflicts:16}"
                source = linecache.getline(filename, line).strip()
                table.append(f"{figures}  {filename}:{line}: {source}")
        return "\n".join(table)
