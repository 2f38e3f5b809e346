#!/usr/bin/env python3
"""Run PopART's own tests, unchanged, against ipu_kit.emulator, and print a table by topic.

CHECKOUT is a clone of graphcore/popart at the branch sdk-release-3.4. Nothing is written there.
"""

from __future__ import annotations

import argparse
import csv
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from upstream_popart_plugin import OUTCOMES, Judge, bind_popart

_AGREEING = ("passed", "wording")
_COLUMNS = (*OUTCOMES[1:], OUTCOMES[0])


@dataclass(frozen=True)
class TestFile:
    path: str
    topic: str
    target: str
    runnable: int = 1
    excluded: frozenset[str] = frozenset()

    @property
    def group(self) -> str:
        return "operators" if self.topic.startswith("op: ") else self.topic


def listed_files() -> list[TestFile]:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        return [
            TestFile(
                row["path"],
                row["topic"],
                row["upstream_targets"].replace("default", "Cpu"),
                int(row["runnable"]),
                frozenset(entry.partition(":")[0] for entry in row["excluded_tests"].split("; ")),
            )
            for row in csv.DictReader(file, delimiter="\t")
        ]


def _target_for(source: str) -> str:
    return "Hw" if "requires_ipu" in source and "requires_ipu_model" not in source else "IpuModel2"


def choose_files(args: argparse.Namespace) -> list[TestFile]:
    files = listed_files()
    if args.unlisted:
        paths = [
            path.relative_to(args.checkout) for path in (args.checkout / "tests/integration").rglob("*.py")
        ]
        new = {str(path) for path in paths} - {file.path for file in files}
        sources = {path: (args.checkout / path).read_text() for path in sorted(new)}
        # Those that start other programs need poprun and a cluster.
        files = [
            TestFile(path, "unlisted", _target_for(text))
            for path, text in sources.items()
            if "def test_" in text and "subprocess" not in text
        ]
    return [
        file
        for file in files
        if any(text in file.path for text in args.file or [""])
        and any(text in file.topic or text == file.group for text in args.topic or [""])
        and not any(text in file.path for text in args.skip or [])
    ]


def run_pytest(file: TestFile, args: argparse.Namespace, folder: str, judge: Judge, extra: list[str]) -> None:
    """In a child process, whose results go into `folder`."""
    os.chdir(folder)
    if not args.verbose:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 1)
            os.dup2(sink.fileno(), 2)
    tests = args.checkout / "tests"
    options = [f"--rootdir={tests}", f"--confcutdir={tests}", f"--basetemp={folder}/tmp", "-k", args.k]
    options += ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "--disable-warnings"]
    options += ["--tb=short"] if args.verbose else ["--tb=no", "--assert=plain"]
    pytest.main([str(args.checkout / file.path), *options, *extra], plugins=[judge])
    Path(folder, "results.json").write_text(json.dumps(judge.results))


def run_in_child(file: TestFile, args: argparse.Namespace, folder: str) -> None:
    sys.path.append(str(args.checkout / "tests" / "integration"))
    run_pytest(file, args, folder, Judge(set(file.excluded)), [f"--device-type={file.target}"])


def run_file(file: TestFile, args: argparse.Namespace, run: Callable[..., None]) -> dict[str, list[str]]:
    """The files interfere with one another, so each gets a process. Forking saves importing torch again."""
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=run, args=(file, args, folder))
        child.start()
        child.join(args.timeout)
        child.kill()
        child.join()
        saved = Path(folder, "results.json")
        results = (
            json.loads(saved.read_text()) if saved.exists() else {"(import)": ["error", "crash or timeout"]}
        )
    if "(import)" in results:  # Every test in the file counts against the emulator.
        return {f"(test {number + 1})": results["(import)"] for number in range(file.runnable)}
    return results


def print_table(counts: dict[str, Counter[str]]) -> None:
    others = sum((count for topic, count in counts.items() if topic != "operators"), Counter())
    rows = {
        **dict(sorted(counts.items())),
        "**all but operators**": others,
        "**all**": sum(counts.values(), Counter()),
    }
    print("| " + " | ".join(["topic", "tests", *_COLUMNS, "agree"]) + " |")
    print("|---" + "|--:" * (len(_COLUMNS) + 2) + "|")
    for topic, count in rows.items():
        total = sum(count.values())
        if total:
            share = sum(count[outcome] for outcome in _AGREEING) / total
            cells = [topic, total, *(count[outcome] for outcome in _COLUMNS), f"{share:.1%}"]
            print("| " + " | ".join(map(str, cells)) + " |")


def argument_parser(description: str | None, timeout: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkout", metavar="CHECKOUT", type=lambda text: Path(text).resolve())
    parser.add_argument("--file", action="append", help="only files whose path contains this; repeatable")
    parser.add_argument("-k", default="", help="only tests that match this pytest expression")
    parser.add_argument("--unlisted", action="store_true", help="run the files that are not in the list")
    parser.add_argument(
        "--failures", action="store_true", help="give the reason for each test that disagrees"
    )
    parser.add_argument(
        "--wording", action="store_true", help="show both messages where only the wording differs"
    )
    parser.add_argument("--verbose", action="store_true", help="show pytest's output, with tracebacks")
    parser.add_argument(
        "--timeout", type=float, default=timeout, help="seconds for each file (default: %(default)g)"
    )
    return parser


def run_files(files: list[TestFile], args: argparse.Namespace, run: Callable[..., None]) -> None:
    if not files:
        sys.exit("No test file matches.")
    sys.dont_write_bytecode = True
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    shown = {*(OUTCOMES[3:] if args.failures else ()), *(["wording"] if args.wording else ())}
    counts: dict[str, Counter[str]] = {}
    for file in files:
        for test, (outcome, reason) in run_file(file, args, run).items():
            counts.setdefault(file.group, Counter())[outcome] += 1
            if outcome in shown:
                print(f"{outcome}: {Path(file.path).name}::{test}: {reason}", flush=True)
    print_table(counts)


def main() -> None:
    parser = argument_parser(__doc__, timeout=600)
    parser.add_argument("--skip", action="append", help="not files whose path contains this; repeatable")
    parser.add_argument("--topic", action="append", help="only topics that contain this; repeatable")
    args = parser.parse_args()
    if not (args.checkout / "tests/integration/test_util.py").is_file():
        parser.error(f"{args.checkout} is not a checkout of graphcore/popart")
    bind_popart()
    run_files(choose_files(args), args, run_in_child)


if __name__ == "__main__":
    main()
