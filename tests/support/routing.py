"""Made-up routings, and a plain model that follows one."""

import numpy as np
import torch

from lorimer.core.records.episodes import Batch
from lorimer.core.routing import encode_routing

LAYERS = 2
EXPERTS = 8


def made_up_routing(tokens):
    """Two experts for each token and layer. Sequences that start alike get the same ones there."""
    seeds = np.asarray(tokens) + np.arange(len(tokens))
    first = seeds[:, None] + np.arange(LAYERS)
    second = first + 1 + seeds[:, None] % 3
    return (np.stack([first, second], -1) % EXPERTS).astype(np.uint8)


def with_routing(episode, route=made_up_routing):
    """Return the episode as if an engine had chosen the experts `route(tokens)`."""
    calls = []
    for prompt, call in zip(episode.prompts(), episode.calls, strict=True):
        start = max(len(prompt) - len(call.added_token_ids) - 1, 0)
        routing = route(prompt + call.completion_token_ids)[start:-1]
        calls.append(call.model_copy(update={"routing": encode_routing(routing)}))
    return episode.model_copy(update={"calls": calls})


def batch_with_routing(batch):
    return Batch(groups=[[with_routing(episode) for episode in group] for group in batch.groups])


def list_routers(model):
    return [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))]


def follow_made_up_routing(model):
    """Make a plain model use `made_up_routing`, and weigh those experts by a softmax of their logits."""
    inputs = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: inputs.append(ids[0][0].tolist()))
    for layer, router in enumerate(list_routers(model)):

        def choose(router, arguments, outputs, layer=layer):
            logits = outputs[0]
            experts = torch.from_numpy(made_up_routing(inputs[-1])[:, layer]).long()
            if getattr(router, "norm_topk_prob", True):
                return logits, logits.gather(1, experts).softmax(1), experts
            return logits, logits.softmax(1).gather(1, experts), experts

        router.register_forward_hook(choose)
    return model


@torch.no_grad()
def plain_routing(model, tokens):
    """The experts that an untouched model chooses for one sequence, in ascending order."""
    choices = []
    hooks = [
        router.register_forward_hook(lambda router, arguments, outputs: choices.append(outputs[2]))
        for router in list_routers(model)
    ]
    model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(choices, 1).numpy())
