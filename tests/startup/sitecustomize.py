"""Python runs this in every process that a test starts. Ray Train starts eight for each job.

Importing torch and Ray makes a million objects that are never garbage. At the default threshold, looking through them
takes a fifth of each start.
"""

import gc

gc.set_threshold(100_000)
