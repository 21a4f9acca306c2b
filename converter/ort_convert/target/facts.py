"""One record for each platform and each provider. Rules ask for a fact, never for a name."""

from typing import NamedTuple


class Platform(NamedTuple):
    name: str | None
    may_saturate: bool = False  # x86 without VNNI adds pairs of 8-bit products in 16 bits.
    may_have_arm_faults: bool = False  # Some ARM processors compute a few kernels wrongly.
    may_lack_four_bit_kernels: bool = False  # WebAssembly expands such weights in each run.
    has_arm_kernels: bool = False  # The file may keep nodes that only ARM runs.
    multiplies_signed_bytes: bool = False  # Products of int8 activations are as fast as of uint8.
    has_plain_kernels: bool = False  # Norms, means and attention have no vector code of their own.


ANY_PLATFORM = Platform(
    None, may_saturate=True, may_have_arm_faults=True, may_lack_four_bit_kernels=True
)
PLATFORMS = {
    "arm": Platform(
        "arm", may_have_arm_faults=True, has_arm_kernels=True, multiplies_signed_bytes=True
    ),
    "amd64": Platform("amd64", may_saturate=True),
    "web": Platform("web", may_lack_four_bit_kernels=True, has_plain_kernels=True),
}


class Provider(NamedTuple):
    name: str
    conditions: str  # The function in `providers/` that says which nodes it takes in a release.
    shapes_standard: bool = False  # Whether the level `standard` must cost it no node.
    needs_unsigned_activations: bool = False
    # Only a provider that runs float16 nodes without casts has this warning about the CPU.
    float16_warning: str = ""


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider(
            "coreml",
            "coreml:program_conditions",
            shapes_standard=True,
            float16_warning="The file keeps float16 for CoreML, so it loads only where CoreML "
            "takes those nodes, with ModelFormat=MLProgram. For a file that the CPU can run too, "
            "use --optimize standard in place of --provider.",
        ),
        Provider("coreml-neuralnetwork", "coreml:network_conditions", shapes_standard=True),
        Provider(
            "nnapi", "nnapi:conditions", shapes_standard=True, needs_unsigned_activations=True
        ),
    )
}
