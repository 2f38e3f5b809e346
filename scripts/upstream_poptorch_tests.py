#!/usr/bin/env python3
"""Run PopTorch's own tests, unchanged, against ipu_kit.poptorch, and print a table by topic.

CHECKOUT is a clone of graphcore/poptorch at the branch sdk-release-3.4. Nothing is written there. The tests were
written for torch 2.0. upstream_poptorch_tests.tsv lists the files, and the tests that are out of scope: those
that need an IPU, or that read PopTorch's log, PopART's IR, a profile or a private function.
"""

from __future__ import annotations

import argparse
import csv
import enum
import gc
import importlib
import os
from pathlib import Path

from upstream_popart_plugin import Judge
from upstream_popart_tests import TestFile, argument_parser, run_files, run_pytest

from ipu_kit import sdk


def choose_files(args: argparse.Namespace) -> list[TestFile]:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as listing:
        files = [
            TestFile(
                row["path"],
                row["topic"],
                "",
                int(row["in_scope"]),
                frozenset(entry.partition(":")[0] for entry in row["excluded_tests"].split(";")),
            )
            for row in csv.DictReader(listing, delimiter="\t")
        ]
    if args.unlisted:
        paths = {f"tests/{path.name}" for path in args.checkout.glob("tests/*_test.py")}
        files = [TestFile(path, "unlisted", "") for path in sorted(paths - {file.path for file in files})]
    return [file for file in files if any(text in file.path for text in args.file or [""])]


def run_in_child(file: TestFile, args: argparse.Namespace, folder: str) -> None:
    import poptorch

    judge = Judge(set(file.excluded), poptorch.NotEmulatedError)
    run_pytest(file, args, folder, judge, ["--reduced-testing"] * args.reduced)


def main() -> None:
    parser = argument_parser(__doc__, timeout=1800)
    parser.add_argument(
        "--reduced", action="store_true", help="use the suite's own shorter lists of parameters"
    )
    args = parser.parse_args()
    if not (args.checkout / "tests/helpers.py").is_file():
        parser.error(f"{args.checkout} is not a checkout of graphcore/poptorch")
    # Without IPUs the suite is run on the IPU Model, which takes any number of them.
    os.environ["POPTORCH_IPU_MODEL"] = "1"
    # Some tests start pytest in the checkout.
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", PYTEST_ADDOPTS="-p no:cacheprovider")
    sdk.emulate(always=True)
    # One file lists this private enum as it is imported, for a test that is out of scope.
    importlib.import_module("poptorch").poptorch_core.TestErrorType = enum.Enum("TestErrorType", "")
    gc.freeze()  # The suite collects garbage before each test.
    run_files(choose_files(args), args, run_in_child)


if __name__ == "__main__":
    main()
