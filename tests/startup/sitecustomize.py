"""Run by every Python that the tests start, Airflow's, MLflow's and Ray's among them.

It does what `collect_rarely` does. Importing that would also set our privacy switches, and so hide
from the tests a program that is started without them.
"""

import atexit
import gc
import sys

gc.set_threshold(20_000)
atexit.register(lambda: "triton" in sys.modules or gc.freeze())
