"""What a check after every epoch adds to the manual's plain training loop."""

import re
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torchstein as ts

PAGE = Path(__file__).parents[2] / "docs" / "guide" / "training.md"
REPEATS = 3


class TimedMonitor(ts.Monitor):
    seconds = 0.0

    def update(self, batch):
        start = time.perf_counter()
        super().update(batch)
        TimedMonitor.seconds += time.perf_counter() - start

    def compute(self):
        start = time.perf_counter()
        result = super().compute()
        TimedMonitor.seconds += time.perf_counter() - start
        return result


def main() -> None:
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    # The first block makes the file, and the second trains on it.
    example = "".join(blocks[:2])
    ts.Monitor = TimedMonitor
    for label in ["first run, which loads the compiled kernels", *["again"] * REPEATS]:
        TimedMonitor.seconds, start = 0.0, time.perf_counter()
        with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(StringIO()):
            exec(example, {})
        checks = TimedMonitor.seconds
        rest = time.perf_counter() - start - checks
        print(f"{label}: {rest:.2f} s and {checks:.2f} s of checks, which add {checks / rest:.1%}")


if __name__ == "__main__":
    main()
