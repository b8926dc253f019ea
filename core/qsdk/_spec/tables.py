"""The values that the codes of a 4-bit table stand for."""

# Quantiles of a normal distribution, from the QLoRA paper (Dettmers et al., 2023).
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def _with_signs(*sizes: float) -> tuple[float, ...]:
    padded = (*sizes, *[0.0] * (8 - len(sizes)))
    return (*padded, *(-size for size in padded))


# These are ggml's.
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # it has no zero
IQ1 = (-0.875, 0.125, 1.125, 0.0, -1.125, -0.125, 0.875, *[0.0] * 9)  # -1, 0 and 1, up or down by an eighth
IQ2 = _with_signs(8 / 8, 25 / 8, 43 / 8)
IQ3_XXS = _with_signs(1, 3, 5, 7, 9, 11, 13, 15.5)
IQ3_S = _with_signs(1, 3, 5, 7, 9, 11, 13, 15)
