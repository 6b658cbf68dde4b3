"""Take one update each way, check that the gradients agree, and end with one line of JSON."""

import time
from collections.abc import Sequence

from benchmarks.peer import print_result
from benchmarks.screenshots import work
from benchmarks.screenshots.per_call import Update, read_last_gradient, update_per_call
from lorimer.core.records.episodes import Episode
from lorimer.gateway.template import build_template
from lorimer.model.loading.source import locate_model
from lorimer.model.policy import Policy
from lorimer.training.settings import TrainConfig
from lorimer.training.trainer import Trainer

_MAX_GRADIENT_DIFFERENCE = 1e-2


def update_as_tree(policy: Policy, episodes: Sequence[Episode]) -> Update:
    """Take a step with no image encoded yet. A second step, which finds them all cached, tells their cost."""
    trainer = Trainer(policy, TrainConfig())
    gradients = []
    trainer.optimizer.register_step_pre_hook(lambda *_: gradients.append(read_last_gradient(policy.model)))

    started = time.perf_counter()
    metrics = trainer.train_on_demonstrations(episodes)
    seconds = time.perf_counter() - started
    cached_seconds = trainer.train_on_demonstrations(episodes).seconds
    trainer.close()

    assert policy.image_encoder
    images = policy.image_encoder.images_encoded
    return Update(seconds, seconds - cached_seconds, images, metrics.tokens_computed, gradients[0])


def main() -> None:
    folder = locate_model(work.MODEL)
    policy = Policy(folder, precision="float32")
    episodes = work.make_group(build_template(policy))
    tree = update_as_tree(policy, episodes)
    per_call = update_per_call(folder, episodes)

    difference = (tree.gradient - per_call.gradient).norm()
    if not difference < _MAX_GRADIENT_DIFFERENCE:
        raise SystemExit(f"the two gradients differ by {difference:.2g}")
    print(f"{len(episodes)} episodes of {work.TURNS} screenshots; the gradients differ by {difference:.1e}")
    for name, update in (("as a tree", tree), ("one sample a call", per_call)):
        print(
            f"{name}: {update.seconds:.1f} s, of which {update.encoding_seconds:.1f} s to encode "
            f"{update.images} images, and the rest for {update.tokens:,} tokens"
        )
    ratio = (per_call.seconds - per_call.encoding_seconds) / (tree.seconds - tree.encoding_seconds)
    print(f"with every image already encoded on both sides, the tree is {ratio:.1f} times as fast")
    print_result("screenshots", "transformers, one sample a call", tree.seconds, per_call.seconds)


if __name__ == "__main__":
    main()
