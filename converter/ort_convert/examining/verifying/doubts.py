"""What the runs leave unjudged, in words, and the inputs that would settle it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ort_convert.errors import quote
from ort_convert.examining.verifying.evidence import UNMOVED, Blank, Seen, blank_outputs
from ort_convert.examining.verifying.feeds import missing_inputs
from ort_convert.examining.verifying.trials import Findings
from ort_convert.examining.verifying.verdicts import listed
from ort_convert.graph.model import Model
from ort_convert.graph.value_types import describe_type
from ort_convert.results import OutputComparison


class Doubts:
    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        self.model, self.given = model, given
        self.made_up = missing_inputs(model.graph, given)
        self.reasons: list[str] = []
        self.notes: list[str] = []  # Lesser doubts, which leave the verdict standing.
        self.needed: dict[str, None] = {}  # In order, and each once.

    def weigh(
        self,
        findings: Findings,
        seen: Seen,
        outputs: Mapping[str, OutputComparison],
        causes: Mapping[str, str],
    ) -> tuple[OutputComparison, ...]:
        """Collect the doubts, and return the outputs without the matches that prove nothing."""
        if not findings.trials:
            names = self.made_up or [*self.given]
            remedy = f" {self._ask_for(names)} or --dim." if names else ""
            self.reasons.append(findings.refusal + remedy)
        elif unvaried := [quote(name) for name in self.made_up if name not in findings.varied]:
            self.notes.append(
                f"Only the safe values could be tried for {listed(unvaried)}. Pass real ones "
                "with --inputs."
            )
        unsure = defaultdict(list)
        for name in (name for name, output in outputs.items() if not output.judged):
            unsure[causes.get(name, "Rounding may explain the difference")].append(quote(name))
        self.reasons += (
            f"{cause}, so a fault could hide in output {listed(names)}. Say what you accept with "
            "--tolerance, --min-cosine or --min-agreement."
            for cause, names in unsure.items()
        )
        blanks = [
            blank
            for blank in blank_outputs(self.model, seen, self.given, findings.varied)
            if outputs[blank.output].matches
            # If only the converted file moves it, the source's terms cancel, and were compared.
            and not (blank.state in UNMOVED and outputs[blank.output].largest_error)
        ]
        self._describe(blanks)
        void = {blank.output for blank in blanks if blank.is_decisive}
        return tuple(
            replace(output, matches=False, judged=False) if name in void else output
            for name, output in outputs.items()
        )

    def _describe(self, blanks: Iterable[Blank]) -> None:
        groups = defaultdict(list)
        for blank in blanks:
            groups[blank.state, blank.is_decisive].append(blank)
        for (state, is_decisive), alike in groups.items():
            names = listed([quote(blank.output) for blank in alike])
            subject = f"Output {names} is" if len(alike) == 1 else f"Outputs {names} are"
            fact = f"{subject} {state} on every input that was tried"
            if is_decisive:
                behind = list(dict.fromkeys(name for blank in alike for name in blank.inputs))
                needed = [name for name in behind if name not in self.given] or behind
                self.reasons.append(f"{fact}, so a fault could hide. {self._ask_for(needed)}.")
            else:
                self.notes.append(f"{fact}.")

    def _ask_for(self, names: list[str]) -> str:
        self.needed |= dict.fromkeys(names)
        types = self.model.graph.types
        described = [
            f"{quote(n)} {describe_type(types[n])}" if n in types else quote(n) for n in names
        ]
        kind = "other" if all(name in self.given for name in names) else "real"
        return f"Give {kind} values for {listed(described)} with --inputs"
