"""Runs a script that was written for torchrun, unchanged, and finds out what it is doing.

running    starts the ranks, and runs the script on each as `__main__`
phases     finds forward, backward, the optimizer and the steps
memory     measures live tensors by kind
names      marks the labels that come from `record_function`
children   notices a script that starts ranks of its own
"""

from parlab.scripts.running import run_script

__all__ = ["run_script"]
