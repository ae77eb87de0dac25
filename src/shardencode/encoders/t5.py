"""T5 in fewer passes over memory."""

from typing import Any


def tune_t5(network: Any) -> Any:
    """Changes a loaded transformers model in place, if it is a T5, mT5 or umT5. Call it before the model is offloaded.

    Afterwards it computes in the types that its weights were loaded in, whatever autocast says.
    """
    import torch
    from transformers.activations import NewGELUActivation

    if network.config.model_type not in ("t5", "mt5", "umt5"):
        return network
    # In fp16 transformers keeps `wo` in fp32, since its results overflow. The norms then get one type and give another.
    has_one_type = len({parameter.dtype for parameter in network.parameters()}) == 1
    for name, module in list(network.named_modules()):
        if isinstance(module, NewGELUActivation):  # The same formula, in eight operations.
            network.set_submodule(name, torch.nn.GELU("tanh"))
        elif has_one_type and type(module).__name__.endswith("T5LayerNorm"):
            norm = torch.nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
            norm.weight = module.weight
            network.set_submodule(name, norm)
    for device_type in ("cpu", "cuda", "mps"):
        network.forward = torch.autocast(device_type, enabled=False)(network.forward)
    return network
