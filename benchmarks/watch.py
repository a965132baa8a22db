"""Run a command, and report its time and the peak memory of the driver and of each Dask worker.

python benchmarks/watch.py pcs-dask run VOC2007 OUT --train train --test val
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def peak_bytes(pid: int) -> int:
    """The kernel's own high-water mark, so that no short peak is missed."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def watch(command: list[str]) -> dict[str, object]:
    start, workers, driver = time.perf_counter(), {}, 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while True:
            with suppress(psutil.Error, OSError):
                driver = max(driver, peak_bytes(process.pid))
                for child in psutil.Process(process.pid).children():
                    if "spawn_main" in " ".join(child.cmdline()):
                        workers[child.pid] = max(workers.get(child.pid, 0), peak_bytes(child.pid))
            with suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=0.2)
                break
    return {
        "status": process.returncode,
        "seconds": round(time.perf_counter() - start, 1),
        "driver_mb": driver // 10**6,
        "workers_mb": [peak // 10**6 for peak in workers.values()],
        "output": output,
    }


if __name__ == "__main__":
    result = watch(sys.argv[1:])
    print(result.pop("output"), result, sep="")
