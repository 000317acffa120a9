"""What a front end, which has no torch, needs to know of the kernels."""


def flat_size(outputs: int, inputs: int) -> int:
    """The room that `pack_flat` needs on any device."""
    return (outputs + -outputs % 32) * (inputs + -inputs % 16)
