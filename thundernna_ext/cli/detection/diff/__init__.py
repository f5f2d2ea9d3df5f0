"""`thundernna diff` for two detectors' runs: the change in AP, with a paired interval."""
