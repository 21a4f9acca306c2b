"""Run the user's samples to choose what computes in integers, and to fit the rounded weights."""

from ort_convert.passes.calibrating.calibrator import CalibrationRequest, Calibrator
from ort_convert.passes.calibrating.sampling import split_samples
from ort_convert.passes.optimizing.rule import RULES, Stage

__all__ = ["LATE_RULES", "CalibrationRequest", "Calibrator", "split_samples"]

# These rules would hide layers and gates in float kernels, so they wait until after calibration.
LATE_RULES = {"fuse_silu"} | {
    name
    for name, rule in RULES.items()
    if rule.stage in (Stage.FUSE, Stage.LAY_OUT, Stage.ADAPT) and not rule.is_required
}
