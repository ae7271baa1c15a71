"""PopART's optimizers: their settings, and which of the shared update rules they stand for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ipu_dynamo import training
from popart import names
from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.errors import popart_exception

# A scalar that can be anchored: the settings that it is made of, and how.
Scalar = tuple[Sequence[str], Callable[..., Any]]
# Not a setting: what the summed gradient is divided by to give its mean, if that happens in the update.
DIVISOR = "divisor"


class OptimizerValue:
    """A number, and whether it is fixed for the life of a session."""

    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._value, self._is_constant = float(val), bool(isConst)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._is_constant

    def __repr__(self) -> str:
        return f"OptimizerValue({self._value}, {self._is_constant})"


Settings = Mapping[str, OptimizerValue]
UserSettings = Mapping[str, tuple[float, bool] | OptimizerValue]


@dataclass(frozen=True)
class ClipNormSettings:
    """Scale a group's gradients down to a joint L2 norm of `maxNorm`. A group of `None` is every weight."""

    weightIds: Sequence[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        if not self.maxNorm > 0:
            raise popart_exception(f"maxNorm must be positive, not {self.maxNorm}.")

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(list(weightIds), maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(None, maxNorm)


class Optimizer(ABC):
    _defaults: ClassVar[Mapping[str, float]]
    # Settings that no single weight can override, and which therefore have no "default" in their names.
    _global: ClassVar[Sequence[str]] = ("lossScaling",)
    # The names that the shared rules give to the settings.
    _rule_names: ClassVar[Mapping[str, str]]

    def __init__(
        self,
        values: UserSettings | None,
        clipping: Iterable[ClipNormSettings],
        accumulator_type: DataType,
        slots: Mapping[str, tuple[str, DataType]],
        *modes: Any,
    ) -> None:
        keys = {
            name if name in self._global else f"default{name[0].upper()}{name[1:]}": name for name in self._defaults
        }
        defaults = {name: OptimizerValue(value) for name, value in self._defaults.items()}
        # Each weight's own settings, and under `None` those of the rest.
        self._settings: dict[str | None, Settings] = {None: self._parse(values or {}, keys, defaults)}
        self._clipping, self._accumulator_type, self._modes = list(clipping), accumulator_type, modes
        # For each of the rule's slots, the prefix of its id and its type.
        self._slots = slots

    def insertSpecific(self, weightId: str, values: UserSettings) -> None:
        if weightId in self._settings:
            raise popart_exception(f"{weightId!r} has specific settings already.")
        keys = {name: name for name in self._defaults if name != "lossScaling"}
        self._settings[weightId] = self._parse(values, keys, self._settings[None])

    def getLossScalingVal(self) -> float:
        return self._settings[None]["lossScaling"].val()

    def _parse(self, values: UserSettings, keys: Mapping[str, str], defaults: Settings) -> Settings:
        settings, kind = dict(defaults), type(self).__name__
        for key, given in values.items():
            if key not in keys:
                raise popart_exception(f"{kind} has no setting {key!r}. It takes {', '.join(keys)}.")
            try:
                value = given if isinstance(given, OptimizerValue) else OptimizerValue(*given)
            except (TypeError, ValueError):
                raise popart_exception(f"{key} must be a pair (value, isConst), not {given!r}.") from None
            if value.val() < 0 or math.isnan(value.val()) or (value.val() == 0 and keys[key].endswith("Scaling")):
                raise popart_exception(f"{kind} cannot have {key} = {value.val()}.")
            settings[keys[key]] = value
        if not _is_active(settings["learningRate"]):
            raise popart_exception(f"{kind} with a constant learning rate of zero would never train.")
        return settings

    def _compiled_part(self) -> dict[str, Any]:
        """All that a session's program depends on."""
        fixed = {
            f"{name}{f' of {owner!r}' if owner else ''}": value.val() if value.isConst() else "not constant"
            for owner, settings in self._settings.items()
            for name, value in settings.items()
        }
        types = (self._accumulator_type, self._slots)
        return {"kind": self._rule_names, "mode": self._modes, "state types": types, "clipping": self._clipping} | fixed

    @abstractmethod
    def _rule(self, settings: Settings) -> training.Rule: ...

    @abstractmethod
    def _scalars(self, settings: Settings) -> dict[str, Scalar]: ...


class SGD(Optimizer):
    _defaults = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "lossScaling": 1.0,
        "nesterov": 0.0,
    }
    _global = ("lossScaling", "nesterov")
    _rule_names = {
        "learningRate": "lr",
        "weightDecay": "weight_decay",
        "momentum": "momentum",
        "dampening": "dampening",
    }

    def __init__(
        self,
        values: UserSettings | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
    ) -> None:
        prefix = names.VELOCITY if accumulatorAndMomentum == SGDAccumulatorAndMomentum.Combined else names.FIRST_SLOT
        super().__init__(values, clip_norm_settings, accumType, {"momentum_buffer": (prefix, accl1Type)})

    def _parse(self, values: UserSettings, keys: Mapping[str, str], defaults: Settings) -> Settings:
        settings = dict(super()._parse(values, keys, defaults))
        # It chooses the formula, so it cannot change later.
        return settings | {"nesterov": OptimizerValue(settings["nesterov"].val())}

    def _rule(self, settings: Settings) -> training.Rule:
        on = {name: _is_active(value) for name, value in settings.items()}
        return training.SGD(
            weight_decay=on["weightDecay"], momentum=on["momentum"], dampening=on["dampening"], nesterov=on["nesterov"]
        )

    def _scalars(self, settings: Settings) -> dict[str, Scalar]:
        if not _is_active(settings["momentum"]):
            return {
                "scaledLearningRate0": (
                    ("learningRate", "dampening", "lossScaling", DIVISOR),
                    lambda lr, dp, ls, n: lr * (1 - dp) / ls / n,
                ),
                "weightDecayScaleFactor0": (
                    ("learningRate", "dampening", "weightDecay"),
                    lambda lr, dp, wd: 1 - lr * (1 - dp) * wd,
                ),
            }
        return {
            "scaledLearningRate1": (("learningRate", "velocityScaling"), lambda lr, vs: lr / vs),
            "scaledMomentum1": _plain("momentum"),
            "scaledWeightDecay1": (
                ("dampening", "weightDecay", "velocityScaling"),
                lambda dp, wd, vs: (1 - dp) * wd * vs,
            ),
            "dampeningScaleFactor1": (
                ("dampening", "velocityScaling", "lossScaling", DIVISOR),
                lambda dp, vs, ls, n: (1 - dp) * vs / ls / n,
            ),
        }


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    _defaults = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
        "lossScaling": 1.0,
    }
    _rule_names = {
        "learningRate": "lr",
        "weightDecay": "weight_decay",
        "beta1": "beta1",
        "beta2": "beta2",
        "eps": "eps",
        "maxWeightNorm": "max_weight_norm",
    }

    def __init__(
        self,
        values: UserSettings | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        second = (names.SECOND_SLOT, accl2_type)
        slots = {"exp_avg": (names.FIRST_SLOT, accl1_type), "exp_avg_sq": second, "exp_inf": second}
        if scaled_optimizer_state:
            # Scaling exists to keep a half-precision moment from underflowing. Full precision does that too.
            slots = {slot: (prefix, DataType.FLOAT) for slot, (prefix, _) in slots.items()}
        if values and "maxWeightNorm" in values:  # Programs use both spellings.
            values = {"defaultMaxWeightNorm" if key == "maxWeightNorm" else key: value for key, value in values.items()}
        super().__init__(values, clip_norm_settings, accum_type, slots, mode, weight_decay_mode)

    def _rule(self, settings: Settings) -> training.Rule:
        mode, decay_mode = self._modes
        decay = {"weight_decay": _is_active(settings["weightDecay"]), "decoupled": decay_mode == WeightDecayMode.Decay}
        if mode == AdamMode.AdaMax:
            return training.AdaMax(eps_in_maximum=False, **decay)
        kind = training.Lamb if mode in (AdamMode.Lamb, AdamMode.LambNoBias) else training.Adam
        return kind(bias_correction=mode in (AdamMode.Adam, AdamMode.Lamb), **decay)

    def _scalars(self, settings: Settings) -> dict[str, Scalar]:
        ids = {"adamBeta1": "beta1", "adamBeta2": "beta2", "adamEps": "eps"}
        return {name: _plain(ids.get(name, name)) for name in ("learningRate", "weightDecay", "maxWeightNorm", *ids)}


class Adaptive(Optimizer):
    _defaults = {
        "learningRate": 0.01,
        "weightDecay": 0.0,
        "alpha": 0.99,
        "momentum": 0.0,
        "eps": 1e-6,
        "lossScaling": 1.0,
    }
    _rule_names = {
        "learningRate": "lr",
        "weightDecay": "weight_decay",
        "alpha": "alpha",
        "momentum": "momentum",
        "eps": "eps",
    }

    def __init__(
        self,
        values: UserSettings | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.FLOAT,
        rmsprop_tf_variant: bool = False,
    ) -> None:
        first, second = (names.FIRST_SLOT, accl1_type), (names.SECOND_SLOT, accl2_type)
        slots = {"square_avg": first, "sum": first, "grad_avg": second, "acc_delta": second}
        slots["momentum_buffer"] = (names.THIRD_SLOT, accl3_type)
        super().__init__(values, (), accum_type, slots, mode, weight_decay_mode, rmsprop_tf_variant)

    def _rule(self, settings: Settings) -> training.Rule:
        mode, decay_mode, tensorflow = self._modes
        decay = {"weight_decay": _is_active(settings["weightDecay"]), "decoupled": decay_mode == WeightDecayMode.Decay}
        momentum = _is_active(settings["momentum"])
        if mode in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            centered = mode == AdaptiveMode.CenteredRMSProp
            return training.RMSprop(momentum=momentum, centered=centered, tensorflow=tensorflow, **decay)
        if momentum or tensorflow:
            raise popart_exception(f"{mode.name} takes neither momentum nor rmsprop_tf_variant.")
        return training.AdaGrad(**decay) if mode == AdaptiveMode.AdaGrad else training.AdaDelta(**decay)

    def _scalars(self, settings: Settings) -> dict[str, Scalar]:
        ids = {"adaptiveAlpha": "alpha", "adaptiveMomentum": "momentum", "adaptiveEps": "eps"}
        return {name: _plain(ids.get(name, name)) for name in ("learningRate", "weightDecay", *ids)}


def _is_active(value: OptimizerValue) -> bool:
    return value.val() != 0 or not value.isConst()


def _plain(setting: str) -> Scalar:
    return (setting,), lambda value: value
