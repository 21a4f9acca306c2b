"""One record for each platform and each provider. Rules ask for a fact, never for a name."""

from typing import NamedTuple


class KernelTimes(NamedTuple):
    """Rough nanoseconds on one core. A pair has the time in float32, and in bytes."""

    product: tuple[float, float] = (0.01, 0.0035)  # For each multiplication of a layer.
    depthwise: tuple[float, float] = (0.14, 0.04)
    gathering: tuple[float, float] = (0.12, 0.03)  # For each input under each window.
    result: tuple[float, float] = (0.12, 0.1)  # For each result of a layer.
    weight: tuple[float, float] = (0.1, 0.02)  # A float layer expands its weights in each run.
    element: tuple[float, float] = (0.1, 0.16)
    sigmoid: tuple[float, float] = (0.2, 0.3)
    move: tuple[float, float] = (0.3, 0.08)
    conversion: float = 0.2  # To bytes or from them, with the change of layout.
    node: float = 700


# WebAssembly rounds a layer's results one by one, and has no depthwise kernel for bytes.
WEB_TIMES = KernelTimes(
    product=(0.055, 0.02),
    depthwise=(0.2, 0.6),
    result=(0.3, 5),
    weight=(0.15, 0.3),
    element=(0.2, 0.65),
    sigmoid=(1.9, 0.6),
    conversion=1,
    node=3000,
)


class Platform(NamedTuple):
    name: str | None
    may_saturate: bool = False  # x86 without VNNI adds pairs of 8-bit products in 16 bits.
    may_have_arm_faults: bool = False  # Some ARM processors compute a few kernels wrongly.
    may_lack_four_bit_kernels: bool = False  # WebAssembly expands such weights in each run.
    has_arm_kernels: bool = False  # The file may keep nodes that only ARM runs.
    multiplies_signed_bytes: bool = False  # Products of int8 activations are as fast as of uint8.
    has_plain_kernels: bool = False  # Norms, means and attention have no vector code of their own.
    times: KernelTimes = KernelTimes()


ANY_PLATFORM = Platform(
    None, may_saturate=True, may_have_arm_faults=True, may_lack_four_bit_kernels=True
)
PLATFORMS = {
    "arm": Platform(
        "arm", may_have_arm_faults=True, has_arm_kernels=True, multiplies_signed_bytes=True
    ),
    "amd64": Platform("amd64", may_saturate=True),
    "web": Platform("web", may_lack_four_bit_kernels=True, has_plain_kernels=True, times=WEB_TIMES),
}


class Provider(NamedTuple):
    name: str
    conditions: str  # The function in `providers/` that says which nodes it takes in a release.
    shapes_standard: bool = False  # Whether the level `standard` must cost it no node.
    needs_unsigned_activations: bool = False
    reads_qdq: bool = False  # Whether it runs a layer between Q and DQ nodes in integers.
    # A GPU has kernels of its own, fused ones too. The file must copy values to it and back.
    is_gpu: bool = False
    oldest_release: str = "1.15"  # We know what it takes from this release on.
    # Only a provider that runs float16 nodes without casts has this warning about the CPU.
    float16_warning: str = ""
    plugin: str = ""  # The Python module that adds the provider to the runtime, for `verify`.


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
            "nnapi",
            "nnapi:conditions",
            shapes_standard=True,
            needs_unsigned_activations=True,
            reads_qdq=True,
        ),
        Provider(
            "webgpu",
            "webgpu:conditions",
            is_gpu=True,
            oldest_release="1.30",
            plugin="onnxruntime_ep_webgpu",
        ),
    )
}
WITH_PLUGIN = {name: provider for name, provider in PROVIDERS.items() if provider.plugin}
