"""The operators whose shapes are taken from onnx's inference.

Each was compared with its CPU kernel, on odd attributes, open sizes and empty tensors, in old and
new releases of both. onnx follows the standard, so for any other operator its sizes prove nothing.
"""

STANDARD = (
    "AffineGrid BlackmanWindow Compress DeformConv Det GridSample HammingWindow HannWindow "
    "MaxRoiPool MelWeightMatrix Multinomial NonMaxSuppression OptionalHasElement RandomNormal "
    "RandomUniform RegexFullMatch RoiAlign StringConcat StringNormalizer StringSplit "
    "TfIdfVectorizer Unique"
)
MACHINE_LEARNING = (
    "ArrayFeatureExtractor Binarizer CategoryMapper LabelEncoder LinearClassifier OneHotEncoder "
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap"
)
TRUSTED = {*STANDARD.split(), *(f"ai.onnx.ml.{name}" for name in MACHINE_LEARNING.split())}
