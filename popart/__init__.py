"""Graphcore's PopART API: ONNX models, run and trained on the emulated IPU."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from popart.data_flow import AnchorReturnType, DataFlow
from popart.devices import DeviceInfo, DeviceManager
from popart.enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AdaptiveMode,
    AnchorReturnTypeId,
    BatchSerializationBatchSchedule,
    CollectiveOperator,
    CommGroupType,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    InitType,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    ScatterReduction,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VirtualGraphMode,
    WeightDecayMode,
)
from popart.errors import OutOfMemoryException, popart_exception, popart_internal_exception, popart_runtime_error
from popart.logs import getLogger
from popart.names import (
    reservedAccl1Prefix,
    reservedAccl2Prefix,
    reservedAccl3Prefix,
    reservedAcclPrefix,
    reservedAccumPrefix,
    reservedDefaultScaledLearningRate0Prefix,
    reservedDefaultWeightDecayScaleFactor0Prefix,
    reservedFinalReducedGradPrefix,
    reservedGradientPrefix,
    reservedLossScalingPrefix,
    reservedSpecificScaledLearningRate0Prefix,
    reservedSpecificWeightDecayScaleFactor0Prefix,
    reservedStepPrefix,
    reservedUpdatedVarPrefix,
)
from popart.optimizer_base import ClipNormSettings, Optimizer, OptimizerValue
from popart.optimizers import SGD, Adam, Adaptive, ConstSGD
from popart.options import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    SessionOptions,
    TensorLocation,
    TensorLocationSettings,
)
from popart.patterns import Patterns
from popart.step_io import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import CommGroup, InputSettings, InputShapeInfo, TensorInfo, VariableSettings

if TYPE_CHECKING:
    from popart.building.builder import Builder
    from popart.sessions import InferenceSession, Session, TrainingSession
    from popart.supported import getSupportedOperations, getSupportedOperationsDefinition

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "Adaptive",
    "AdaptiveMode",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutomaticLossScalingSettings",
    "BatchSerializationBatchSchedule",
    "BatchSerializationSettings",
    "Builder",
    "ClipNormSettings",
    "CollectiveOperator",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "ExchangeStrategy",
    "ExecutionPhaseIOSchedule",
    "ExecutionPhaseSchedule",
    "ExecutionPhaseSettings",
    "InferenceSession",
    "InitType",
    "InputSettings",
    "InputShapeInfo",
    "Instrumentation",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "Optimizer",
    "OptimizerValue",
    "OutOfMemoryException",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedStreamMode",
    "ReplicatedTensorSharding",
    "SGDAccumulatorAndMomentum",
    "ScatterReduction",
    "Session",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TileSet",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "WeightDecayMode",
    "getLogger",
    "getSupportedOperations",
    "getSupportedOperationsDefinition",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "reservedAccl1Prefix",
    "reservedAccl2Prefix",
    "reservedAccl3Prefix",
    "reservedAcclPrefix",
    "reservedAccumPrefix",
    "reservedDefaultScaledLearningRate0Prefix",
    "reservedDefaultWeightDecayScaleFactor0Prefix",
    "reservedFinalReducedGradPrefix",
    "reservedGradientPrefix",
    "reservedLossScalingPrefix",
    "reservedSpecificScaledLearningRate0Prefix",
    "reservedSpecificWeightDecayScaleFactor0Prefix",
    "reservedStepPrefix",
    "reservedUpdatedVarPrefix",
]

# PopTorch programs import this package for its enumerations alone, so what needs `onnx` loads on first use.
_NEEDING_ONNX = {
    "Builder": "popart.building.builder",
    "InferenceSession": "popart.sessions",
    "Session": "popart.sessions",
    "TrainingSession": "popart.sessions",
    "getSupportedOperations": "popart.supported",
    "getSupportedOperationsDefinition": "popart.supported",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_ONNX:
        raise AttributeError(f"module 'popart' has no attribute {name!r}")
    if find_spec("onnx") is None:
        raise ImportError(f"popart.{name} needs the extra ipu_dynamo[onnx]. Add it with: pip install onnx")
    return getattr(import_module(_NEEDING_ONNX[name]), name)
