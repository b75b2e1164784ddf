"""The whole suite as one Markdown table: `make bench`, or `make bench ARGS="vmd texture"`."""

import os
import sys
from importlib import import_module

SUITES = ("vmd", "decompositions", "texture", "network", "extraction", "decoding", "phase_speed")
SUITES += ("commands", "readers", "baselines", "job", "startup")


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1e3 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def main() -> None:
    # As the chirpmark command sets them, before torch and NumPy load.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    print("| work | against | ours | theirs | ratio | goal |\n|---|---|--:|--:|--:|--:|")
    for suite in sys.argv[1:] or SUITES:
        for row in import_module(suite).iter_rows():
            ratio = float(row.theirs_s / row.ours_s)
            goal = f"{row.goal:,g}x{' (missed)' * (ratio < row.goal)}" if row.goal else ""
            ratio_text = f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.3g}x"
            cells = (
                row.work,
                row.against,
                format_duration(row.ours_s),
                format_duration(row.theirs_s),
                ratio_text,
                goal,
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
