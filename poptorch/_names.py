"""The names of a plan's variables."""

LOSS = "loss"
LOSS_SCALE = "optimizer/loss_scale"
# The optimizer's `loss_scaling` and `max_grad_norm`.
OPTIMIZER_SETTINGS = "optimizer/settings"
LOSS_SCALE_FACTOR = "optimizer/loss_scale_factor"
CLEAN_STEPS = "optimizer/clean_steps"
ROUNDING_SEED = "optimizer/rounding_seed"


def weight(name: str) -> str:
    return f"weight/{name}"


def gradient(name: str) -> str:
    return f"gradient/{name}"


def accumulator(name: str) -> str:
    return f"accumulator/{name}"


def slot(name: str, slot: str) -> str:
    return f"optimizer/{slot}/{name}"


def hyperparameters(cohort: int) -> str:
    return f"optimizer/hyperparameters/{cohort}"


def step(cohort: int) -> str:
    return f"optimizer/step/{cohort}"


def input(index: int) -> str:
    return f"input/{index}"


def output(index: int) -> str:
    return f"output/{index}"


def is_output(variable: str) -> bool:
    return variable.startswith("output/")
