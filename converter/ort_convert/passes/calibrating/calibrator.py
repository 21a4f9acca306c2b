"""Try plans on the samples, and keep the fastest one that is accurate enough."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.model import Model, Node
from ort_convert.graph.streams.source import StrPath
from ort_convert.passes.calibrating import search
from ort_convert.passes.calibrating.describing import described_layers, integer_weights
from ort_convert.passes.calibrating.planning import Harms, Plan
from ort_convert.passes.calibrating.sampling import Split
from ort_convert.passes.calibrating.study import Fit, Study
from ort_convert.passes.calibrating.units import Unit, find_units
from ort_convert.passes.calibrating.writing import write_integers
from ort_convert.passes.compressing.choosing import WeightRequest, choose
from ort_convert.passes.compressing.recipe import Choice
from ort_convert.passes.optimizing.context import CPU, Policy
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.results import Calibration, StoredWeight
from ort_convert.running.accuracy import DEFAULT_ERROR, Accuracy
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.measures import finite
from ort_convert.running.samples import Sample
from ort_convert.running.session import report_stage

FIRST_WITH_QDQ = 10
CLEARLY_LESS = 0.8  # A smaller difference between two errors may be the samples' chance.
# A `Finish` runs the rest of the conversion, so that a trial measures the file as it would be.
Finish = Callable[[Draft, WeightRequest], tuple[Model, Sequence[StoredWeight]]]


class CalibrationRequest(NamedTuple):
    samples: Split
    max_error: float | None
    outputs: Sequence[str]  # The patterns of `--outputs`.
    library: StrPath | None


class Calibrated(NamedTuple):
    """What is left to convert, and what the report says about it."""

    draft: Draft
    request: WeightRequest
    report: Calibration


class Trial(NamedTuple):
    """A plan that was fitted, converted and measured."""

    fit: Fit
    request: WeightRequest
    accuracy: Accuracy  # The accuracy on the samples that were held out.
    weights: Sequence[StoredWeight]
    error: float  # The error that an app may see, or infinity if the build lacks a kernel.


class Calibrator:
    def __init__(
        self,
        draft: Draft,
        policy: Policy,
        weights: WeightRequest,
        request: CalibrationRequest,
        finish: Finish,
    ) -> None:
        self.draft, self.graph, self.finish = draft, Editor(draft), finish
        self.policy = policy._replace(providers=(), heeds_build=True, is_last=True)
        self.weights, self.request = weights, request
        self.trials: dict[int, Trial] = {}
        self.reasons: dict[Node, str] = {}  # Why each unit stays in float, or "" if it does not.
        with np.errstate(all="ignore"):  # The samples show whether anything overflows.
            self.choices = self._choices(weights)
            units, fitted, library = self._candidates(), request.samples.fitted, request.library
            self.study = Study(self.graph, units, self.choices, fitted, self.policy, library)

    def calibrate(self) -> Calibrated:
        samples, limit = self.request.samples, self.request.max_error
        with np.errstate(all="ignore"):
            if self.policy.target.build:
                self._note(self.study.units, "the build lacks its integer kernel")
                self.study.keep_only(self._fused_units())
            trial = self._checked(plan := self._best_plan())
            self._note(plan.integer, "")
        if limit is not None and trial.accuracy.error > limit:
            least = min(tried.accuracy.error for tried in (trial, *self.trials.values()))
            raise UnsupportedModelError(
                f"no choice keeps the error within {limit:g}: the least was {least:.3g}, even with "
                "float16 weights. Raise --max-error, pick the outputs that count with --outputs, "
                "or leave out --weights."
            )
        shares = [output.agreement for output in trial.accuracy.outputs.values()]
        layers = described_layers(self.graph, self.weights.names, trial.weights, self.reasons)
        report = Calibration(
            fitted_samples=len(samples.fitted),
            checked_samples=len(samples.checked),
            relative_error=finite(trial.accuracy.error),
            agreement=min((share for share in shares if share is not None), default=None),
            layers=tuple(layers),
        )
        return Calibrated(self._written(trial.fit), trial.request, report)

    def _candidates(self) -> list[Unit]:
        units = find_units(self.graph, self.policy.level != CPU) if self._has_kernels() else []
        self._note(units, "--keep-float names it")
        exempt = self.weights.exempt
        units = [unit for unit in units if not self._is_named(unit, exempt)]
        self._note(units, "the samples give it values that are not finite")
        return units

    def _note(self, units: Iterable[Unit], reason: str) -> None:
        """Record why these units stay in float. A later step overwrites that for those it keeps."""
        self.reasons |= {unit.node: reason for unit in units}

    def _choices(self, weights: WeightRequest) -> list[Choice]:
        return choose(self.graph, self.policy, weights).choices

    def _has_kernels(self) -> bool:
        provider = self.policy.target.provider
        has_qdq = self.policy.level == CPU or self.draft.model.opsets[""] >= FIRST_WITH_QDQ
        return has_qdq and (not provider or provider.reads_qdq)

    def _is_named(self, unit: Unit, names: set[str]) -> bool:
        tensor = self.graph.constant(input_at(unit.node, 1))
        return tensor is not None and self.weights.names.is_among(tensor.payload, names)

    def _fused_units(self) -> list[Unit]:
        """The units for which the reduced build has the kernels."""
        kinds: dict[str, list[Unit]] = {"Conv": []}
        for unit in self.study.units:
            kinds.setdefault(unit.node.operation.label, []).append(unit)
        kept: list[Unit] = []
        for label, units in kinds.items():
            if self._is_fused([*kept, *units]):
                kept += units
            elif label == "Conv":
                return []
        return [unit for unit in self.study.units if unit in kept]

    def _is_fused(self, units: list[Unit]) -> bool:
        model, _ = self.finish(self._written(self.study.cautious_fit(units)), self.weights)
        nodes, labels = model.graph.nodes, {unit.node.operation.label for unit in units}
        restored = {n.outputs[0] for n in nodes if n.operation.op_type == "DequantizeLinear"}
        rounded = {n.inputs[0] for n in nodes if n.operation.op_type == "QuantizeLinear"}
        is_left = self.policy.level == CPU and any(
            n.operation.label in labels and n.inputs[0] in restored and n.outputs[0] in rounded
            for n in nodes
        )
        assert self.policy.target.build
        return not (is_left or self.policy.target.build.lacks(model))

    def _best_plan(self) -> Plan:
        planner, limit = self.study.planner, self.request.max_error
        fastest = planner.plan(Harms({}, {}, {}), 0, may_widen=False)
        self._note(self.study.units, "it is no faster in integers")
        self._note(fastest.integer, "in integers, it would add too much error for the time saved")
        if limit is None and not fastest.integer:
            return fastest
        harms = self.study.harms(list(self._accuracy().outputs), weighs_all=limit is not None)
        plans = search.plans(planner, harms, may_widen=limit is not None)
        if limit is None:
            plans = plans[search.best_bargain(plans, planner.float_time) :]
        aim = DEFAULT_ERROR if limit is None else limit * search.CAUTION
        return search.fastest_within(plans, aim, lambda plan: self._fitted(plan).error)

    def _fitted(self, plan: Plan) -> Trial:
        if id(plan) not in self.trials:
            request = self.weights._replace(wider=plan.wider)
            fit = self.study.fit(plan, self._choices(request) if plan.wider else self.choices)
            trial = self._measured(fit, request)
            if trial.error == inf:  # Fitted ranges take more kernels, which a build may lack.
                trial = self._measured(self.study.cautious_fit(plan.integer), request)
            self.trials[id(plan)] = trial
        return self.trials[id(plan)]

    def _checked(self, plan: Plan) -> Trial:
        """The plan with its fitted weights and ranges, or without them if that is better."""
        fitted = self._fitted(plan)
        if not (plan.integer or fitted.fit.products):
            return fitted
        cautious = self._measured(self.study.cautious_fit(plan.integer), fitted.request)
        return cautious if cautious.error < CLEARLY_LESS * fitted.error else fitted

    def _written(self, fit: Fit) -> Draft:
        write_integers(Editor(draft := self.draft.copy()), fit.integers, self.policy)
        return draft

    def _accuracy(self) -> Accuracy:
        return Accuracy(self.request.samples.source, self.request.outputs)

    def _measured(self, fit: Fit, request: WeightRequest) -> Trial:
        stored = list(integer_weights(self.graph, fit.integers, request.names))
        request = request._replace(fitted=fit.products, stored=stored)
        model, weights = self.finish(self._written(fit), request)
        ours = InnerValues(model, "the calibrated model", library=self.request.library)
        source = self.study.model

        def accuracy_on(samples: Sequence[Sample]) -> Accuracy:
            accuracy = self._accuracy()
            for done, sample in enumerate(samples):
                report_stage("checking", done / len(samples))
                feeds = sample.read()
                accuracy.add(sample.label, source.run(feeds, ()), ours.run_in_step(source, feeds))
            return accuracy

        held_out, build = accuracy_on(self.request.samples.checked), self.policy.target.build
        error = held_out.error
        if self.request.max_error is not None:  # A few samples may miss the hard inputs.
            fitted = accuracy_on(self.request.samples.fitted)
            error = max(search.likely_most(held_out), search.likely_most(fitted))
        if build and build.lacks(model):
            error = inf
        return Trial(fit, request, held_out, weights, error)
