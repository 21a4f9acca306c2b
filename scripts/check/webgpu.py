"""Run our files on the real WebGPU provider, over a software driver. Exits 1 on a miss.

A file for the provider must be right there and on the CPU alone. Any other file must be right there
or fail with an error, and then `validate` must object to it.
"""

import argparse
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import onnx

import ort_convert
from ort_convert.running.measures import dot_products
from ort_convert.running.session import Session, installed_release
from ort_convert.target.facts import PROVIDERS
from ort_convert.target.operators.catalogue import newest_opset
from ort_convert.target.operators.releases import NEWEST_RELEASE
from scripts.check.sweep import at_opset
from scripts.check.webgpu_models import Sample, samples
from scripts.common.cases import Case, Outputs, computes_alike, operator_cases, outputs_of, run
from scripts.common.vulkan import use_software_driver

RIGHT, WRONG, FAILS, CRASHES, REFUSED = "right", "wrong", "fails", "crashes", "refused"
NO_REFERENCE = "the source does not run on the CPU"
NO_FORMAT = "the ORT format cannot hold the model"
MISS = "MISS"
BATCH, MOST_SECONDS = 300, 120  # A child runs so many models, and each for at most so long.
MOST_APART = 2e-2  # A lossy file's results on the two devices differ by no more.
Result = Outputs | str  # The text says why there are no outputs.


def _run_in_child(model: bytes, feeds: dict[str, Any]) -> Result:
    signal.alarm(MOST_SECONDS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Each process warns of the driver's limits.
    try:
        session = Session(model, provider=PROVIDERS["webgpu"], optimizes=True, remedy="")
        return outputs_of(session, feeds)
    except ort_convert.UnsupportedModelError as error:
        return f"{FAILS}: {str(error)[-300:]}"
    finally:
        signal.alarm(0)


class Device:
    """The provider, in a child process that is replaced when it crashes."""

    def __init__(self) -> None:
        use_software_driver()
        self._start()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=BATCH)

    def run(self, model: bytes, feeds: dict[str, Any]) -> Result:
        try:
            return self._pool.submit(_run_in_child, model, feeds).result()
        except BrokenProcessPool:
            self._start()
            return CRASHES


def for_provider() -> dict[str, Any]:
    return {"provider": "webgpu", "runtime_version": installed_release()}


def verdict(result: Result | None, is_right: Callable[[Outputs], bool]) -> str:
    if isinstance(result, list):
        return RIGHT if is_right(result) else WRONG
    return result or FAILS


def is_within(most: float, expected: Outputs, actual: Outputs) -> bool:
    pairs = zip(expected, actual, strict=True)
    return all(dot_products(*pair).relative_error <= most for pair in pairs)


def sample_misses(device: Device, sample: Sample) -> list[str]:
    """Print the sample's row, and return what it misses."""
    name, model, feeds = sample.case
    expected = run(model.SerializeToString(), feeds)
    assert expected, name
    is_right = partial(is_within, sample.most_error, expected)
    found, misses = {}, []
    ways = {"webgpu": for_provider(), "default": {}, "standard": {"optimize": "standard"}}
    if sample.weights == "int4":
        del ways["standard"]  # That level has no such form.
    for way, options in ways.items():
        data = ort_convert.dumps(model, weights=sample.weights, **options)
        result = device.run(data, feeds)
        found[way] = said = verdict(result, is_right)
        if said != RIGHT and (way == "webgpu" or not said.startswith(FAILS)):
            misses.append(f"{way}: {said}")
        is_valid = ort_convert.validate(data, **for_provider()).ok
        if is_valid and said != RIGHT:
            misses.append(f"{way}: validate finds nothing")
        if way == "webgpu":
            on_cpu = run(data, feeds)
            found["on the CPU alone"] = alone = verdict(on_cpu, is_right)
            misses += [f"on the CPU alone: {alone}"] * (alone != RIGHT)
            misses += [f"{way}: validate objects"] * (not is_valid)
            if on_cpu and verdict(result, partial(is_within, MOST_APART, on_cpu)) == WRONG:
                misses.append("the devices disagree")
    cells = (f"{way}: {said.partition(':')[0]:7}" for way, said in found.items())
    print(f"{name:28}", *cells, flush=True)
    return [f"{name}, {miss}" for miss in misses]


def forms(case: Case) -> Iterator[tuple[Case, dict[str, Any]]]:
    """The case as it is, with constants, and between other nodes; each with its options."""
    newest = newest_opset("", NEWEST_RELEASE)
    if [(each.domain, each.version > newest) for each in case.model.opset_import] == [("", True)]:
        case = case._replace(model=at_opset(case.model, newest))
    yield case, {}
    if len((fixed := with_constants(case)).feeds) < len(case.feeds):
        yield fixed, {}
    if len(case.model.graph.node) == 1:
        yield between_nodes(case), {"optimize": None}


def with_constants(case: Case) -> Case:
    """Only the first input is fed, since many rewrites need constants."""
    model, feeds = deepcopy(case.model), dict(case.feeds)
    for value in list(model.graph.input)[1:]:
        if isinstance(feeds.get(value.name), np.ndarray):
            array = feeds.pop(value.name)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)  # Before it, each initializer was an input too.
    return Case(f"{case.name} with constants", model, feeds)


def between_nodes(case: Case) -> Case:
    """The runtime copies a graph's inputs and outputs by itself, which would hide a wrong place."""
    model = deepcopy(case.model)
    graph, node = model.graph, model.graph.node.pop()
    tensors = {v.name for v in (*graph.input, *graph.output) if v.type.HasField("tensor_type")}
    inner = {name: f"{name}/inner" for name in sorted(tensors)}
    copy = partial(onnx.helper.make_node, "Identity")
    before = [copy([name], [inner[name]]) for name in inner if name in node.input]
    after = [copy([inner[name]], [name]) for name in inner if name in node.output]
    for names in node.input, node.output:
        names[:] = [inner.get(name, name) for name in names]
    graph.node.extend([*before, node, *after])
    return Case(f"{case.name} between nodes", model, case.feeds)


def judge_case(device: Device, case: Case, options: dict[str, Any]) -> tuple[str, str]:
    """What becomes of our file, and the cause if it fails."""
    source = case.model.SerializeToString()  # A BatchNormalization that trains changes its feeds.
    if (expected := run(source, deepcopy(case.feeds))) is None:
        return NO_REFERENCE, ""
    is_right = partial(computes_alike, case, expected)
    try:
        data = ort_convert.dumps(source, supplement=False, **options, **for_provider())
    except ort_convert.ConvertError as error:
        if "the ORT format has no" in str(error):
            return NO_FORMAT, ""
        said = f"{REFUSED}: {error}"
    else:
        if (alone := verdict(run(data, deepcopy(case.feeds)), is_right)) != RIGHT:
            return f"{MISS}: {alone} on the CPU alone", ""
        if (said := verdict(device.run(data, case.feeds), is_right)) == RIGHT:
            return RIGHT, ""
    ours, _, cause = said.partition(":")
    theirs = verdict(device.run(source, case.feeds), is_right).partition(":")[0]
    is_miss = theirs == RIGHT or ours in (WRONG, CRASHES)
    return f"{f'{MISS}: ' * is_miss}{ours}; the .onnx file: {theirs}", cause


def sweep(device: Device, cases: Iterable[tuple[Case, dict[str, Any]]]) -> list[str]:
    tally, misses = Counter[str](), []
    for case, options in cases:
        said, cause = judge_case(device, case, options)
        tally[said] += 1
        misses += [case.name] * said.startswith(MISS)
        if said not in (RIGHT, NO_REFERENCE, NO_FORMAT):
            print(f"{case.name}: {said}.{cause}", flush=True)
    print(*(f"{count:6,} {said}" for said, count in tally.most_common()), sep="\n")
    return misses + ["no case is right"] * (not tally[RIGHT])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="?",
        const="",
        metavar="REGEX",
        help="sweep onnx's operator cases: none may be wrong, or fail unless its .onnx does",
    )
    arguments, device = parser.parse_args(), Device()
    if arguments.cases is None:
        misses = [miss for sample in samples() for miss in sample_misses(device, sample)]
    else:
        cases = (case for case in operator_cases() if re.search(arguments.cases, case.name))
        misses = sweep(device, (form for case in cases for form in forms(case)))
    print(*(f"{MISS} {miss}" for miss in misses), f"misses: {len(misses)}", sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
