"""The prefixes with which training derives tensor ids from those of the model."""

from collections.abc import Callable

GRADIENT = "Gradient___"
UPDATED = "UpdatedVar___"
ACCUMULATOR = "Accum___"
REDUCED_GRADIENT = "FinalReducedGradient___"
VELOCITY = "Accl___"
FIRST_SLOT, SECOND_SLOT, THIRD_SLOT = "Accl1___", "Accl2___", "Accl3___"
STEP = "Step___"
LOSS_SCALING = "lossScaling_"
OPTIMIZER_STATE = (ACCUMULATOR, VELOCITY, FIRST_SLOT, SECOND_SLOT, THIRD_SLOT, STEP)


def scalar_prefix(scalar: str, specific: bool = False) -> str:
    return f"{scalar}___{'specific' if specific else 'default'}___"


def _giving(prefix: str) -> Callable[[], str]:
    return lambda: prefix


reservedGradientPrefix = _giving(GRADIENT)
reservedUpdatedVarPrefix = _giving(UPDATED)
reservedAccumPrefix = _giving(ACCUMULATOR)
reservedFinalReducedGradPrefix = _giving(REDUCED_GRADIENT)
reservedAcclPrefix = _giving(VELOCITY)
reservedAccl1Prefix = _giving(FIRST_SLOT)
reservedAccl2Prefix = _giving(SECOND_SLOT)
reservedAccl3Prefix = _giving(THIRD_SLOT)
reservedStepPrefix = _giving(STEP)
reservedLossScalingPrefix = _giving(LOSS_SCALING)
reservedDefaultScaledLearningRate0Prefix = _giving(scalar_prefix("scaledLearningRate0"))
reservedSpecificScaledLearningRate0Prefix = _giving(scalar_prefix("scaledLearningRate0", specific=True))
reservedDefaultWeightDecayScaleFactor0Prefix = _giving(scalar_prefix("weightDecayScaleFactor0"))
reservedSpecificWeightDecayScaleFactor0Prefix = _giving(scalar_prefix("weightDecayScaleFactor0", specific=True))
