"""Starts ranks, hands them work, and watches them. Importing this does not load torch.

In the caller
  session      `run` and `Ranks`; `magic` (%%ranks, with `cells`) is another way in
  devices      chooses where the ranks run, and `leases` shares GPUs between users
  settings     a site's defaults; `resources` finds the cores and memory that may be used
  processes    starts the host, and asks it for rank processes
  supervisor   watches them through one call; `output` and `failures` put what it hears into words
In the host
  host         has imported torch, and forks the ranks
In a rank
  worker       joins the group and runs the function; `channel` is its socket to the caller
  debugger     answers `breakpoint()` with what to do instead
  torchrun     joins ranks that another launcher has started
Between them
  messages     what these processes say to each other
  packing      sends functions and values; `modules` makes an edited module take effect
"""

from parlab.ranks.channel import report
from parlab.ranks.processes import preload
from parlab.ranks.session import Ranks, Run, run

__all__ = ["Ranks", "Run", "preload", "report", "run"]
