"""Copy the subsets wired/, wired_late/ and room/ out of lora-id-cnn's dataset/ directory."""

import argparse
import shutil
from pathlib import Path

# The source directory, and for boards A to F the first file's index and the file count.
SUBSETS = {
    "wired": ("wired_250_24", [0] * 6, [281, 400, 400, 400, 400, 400]),
    "wired_late": ("wired_250_24", [281, 993, 988, 991, 781, 999], [100] * 6),
    "room": ("room_250_16", [0] * 6, [200, 200, 200, 101, 200, 200]),
}


def copy_subsets(dataset: Path, output: Path) -> None:
    for subset, (source, starts, counts) in SUBSETS.items():
        for board, start, count in zip("ABCDEF", starts, counts, strict=True):
            (directory := output / subset / f"esp32{board}").mkdir(parents=True)
            for file in (dataset / source).rglob(f"esp32{board}*.cfile"):
                if start <= int(file.name.split("_")[1]) < start + count:
                    shutil.copy(file, directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output", type=Path)
    copy_subsets(**vars(parser.parse_args()))
