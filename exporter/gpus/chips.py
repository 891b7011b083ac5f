"""The number formats and FlashAttention versions that each chip supports in hardware.

A higher compute capability does not always have more features, so each chip is listed, and an unlisted chip is unknown.
The number formats are those of the matrix instructions that ptxas 13.0 and LLVM 22 accept for the chip. FlashAttention
support follows the targets of its builds.
"""

from exporter.core.gpu import Identity

FEATURES = ("bf16", "fp8", "nvfp4", "mxfp4", "flash_attention_2", "flash_attention_3", "flash_attention_4")
# One mark for each feature above: + yes, - no, ? not established.
CHIPS = {
    "5.0 5.2 6.0 6.1 7.0 7.2 7.5": "- - - - - - -",
    "8.0 8.6 8.7":                 "+ - - - + - -",
    "8.9":                         "+ + - - + - -",
    "9.0":                         "+ + - - + + +",
    "10.0 10.3 11.0":              "+ + + + + - +",
    "12.0 12.1":                   "+ + + + + - ?",
    "gfx906 gfx1030":              "- - - - - - -",
    "gfx908":                      "+ - - - - - -",
    "gfx90a":                      "+ - - - + - -",
    "gfx942":                      "+ + - - + - -",
    "gfx950":                      "+ + - + + - -",
    "gfx1100 gfx1101 gfx1102":     "+ - - - + - -",
    "gfx1150 gfx1151":             "+ - - - + - -",
    "gfx1200 gfx1201":             "+ + - - + - -",
    "gfx1250":                     "+ + ? + ? - -",
}  # fmt: skip
_BY_CHIP = {
    chip: {feature: mark == "+" for feature, mark in zip(FEATURES, marks.split(), strict=True) if mark != "?"}
    for chips, marks in CHIPS.items()
    for chip in chips.split()
}


def chip_of(identity: Identity) -> str:
    """Returns an NVIDIA GPU's compute capability, an AMD GPU's gfx target, or an empty string if it is unknown."""
    if identity.compute_capability:
        return "{}.{}".format(*identity.compute_capability)
    return identity.architecture if identity.architecture.startswith("gfx") else ""


def native_features(identity: Identity) -> dict[str, bool]:
    return _BY_CHIP.get(chip_of(identity), {})
