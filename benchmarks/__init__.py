"""Speed and memory, each figure beside a peer from the same run. `python -m benchmarks --help` lists the suites."""
