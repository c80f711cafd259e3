"""`raydata-loaders prepare`, for a cluster that has the package only as a job's working directory."""

import sys

from raydata_loaders.cli.main import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
