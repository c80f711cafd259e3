"""`raydata-loaders prepare`, for a cluster that has the package only as a job's working directory."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "prepare")
    runpy.run_module("raydata_loaders", run_name="__main__")
