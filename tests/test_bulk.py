import subprocess
import sys

# In a process of its own, since the tests' process has frozen its objects.
PROGRAM = """
import gc
from parlab._bulk import lasting

gc.unfreeze()
with lasting():
    kept = [[] for _ in range(10_000)]
assert gc.isenabled() and gc.get_freeze_count() == 0
assert any(each is kept for each in gc.get_objects(generation=2))

gc.freeze()
with lasting():
    later = []
seen = gc.get_objects()
assert any(each is later for each in seen) and not any(each is kept for each in seen)
"""


def test_lasting_objects_become_old_and_frozen_ones_stay_frozen():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
