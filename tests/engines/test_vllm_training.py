"""Real vLLM whose weights and adapters change: every answer is that of an engine with no cache."""

import os
import random
from collections import Counter
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import pytest
from vllm_engine import BLOCK, Engine, connector, flip_a_bit_of_each_block
from vllm_training import ROUTES, Learner, save_adapter, save_checkpoint

import kvside

VERSIONS, EVENTS = range(3), ("update", "sleep", "swap", "restart", "flip")
SEED = int(os.environ.get("KVSIDE_SEED", 1))
NOISE = random.Random(0)
STEMS = [NOISE.choices(range(3, 256), k=2 * BLOCK) for _ in range(2)]
PROMPTS = [stem + NOISE.choices(range(3, 256), k=BLOCK + 3) for stem in STEMS for _ in range(2)]


class WrongAnswer(AssertionError):
    pass


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """The checkpoints, and the uncached answer for each version of the weights, of the adapter, and each prompt."""
    root, answers = tmp_path_factory.mktemp("training"), {}
    checkpoints = [save_checkpoint(root / str(version), version) for version in VERSIONS]
    with Engine(checkpoints[0], Learner, adapter=str(root / "adapter")) as engine:
        for weights, adapter in product(VERSIONS, [None, *VERSIONS]):
            engine.update("reload", checkpoints[weights])
            if adapter is not None:
                save_adapter(root / "adapter", adapter)
                engine.reread_adapter()
            for index, prompt in enumerate(PROMPTS):
                answers[weights, adapter, index], _ = engine.answer(prompt, adapter is not None)
    assert len(set(map(tuple, answers.values()))) == len(answers)
    return SimpleNamespace(checkpoints=checkpoints, answers=answers)


def test_each_route_of_an_update_shares_with_an_engine_that_started_from_it(known, sidecar):
    first, second = known.checkpoints[:2]
    with Engine(second, Learner, kv_transfer_config=connector(sidecar)) as engine:
        engine.answer(PROMPTS[0])
    with Engine(first, Learner, kv_transfer_config=connector(sidecar), enable_prefix_caching=True) as engine:
        assert engine.answer(PROMPTS[0]) == (known.answers[0, None, 0], 0)
        for route, version in product(ROUTES, (1, 0)):
            engine.update(route, known.checkpoints[version])
            engine.answer(PROMPTS[1])  # Before the reset, vLLM builds on the stem that it has from the old weights.
            engine.reset()
            assert engine.answer(PROMPTS[0]) == (known.answers[version, None, 0], 3 * BLOCK), route
        assert engine.answer(PROMPTS[1])[0] == known.answers[0, None, 1]
    with Engine(second, Learner, kv_transfer_config=connector(sidecar)) as engine:
        assert engine.answer(PROMPTS[1]) == (known.answers[1, None, 1], 2 * BLOCK)


class Unprotected(Learner):
    """It gives one name to all versions of its weights, or of its adapter."""

    def __init__(self, model, lacks, **options):
        from kvside.vllm.adapters import Adapters
        from kvside.vllm.watch import Watch

        if lacks == "update":
            Watch._name_live = lambda _: "any"
        elif lacks == "swap":
            Adapters.forecast = Adapters.used = lambda *_: "any"
        super().__init__(model, **options)


class Node:
    """An engine behind its sidecar, and the versions that it holds."""

    def __init__(self, run, sidecar, has_own_cache):
        self.run, self.sidecar, self.has_own_cache = run, sidecar, has_own_cache
        self.weights, self.engine = 0, None

    def restart(self):
        self.stop()
        options = {"lacks": self.run.lacks} if self.run.lacks else {}
        self.engine = Engine(
            self.run.known.checkpoints[self.weights],
            Unprotected if options else Learner,
            adapter=self.run.folder,
            kv_transfer_config=connector(self.sidecar),
            enable_prefix_caching=self.has_own_cache,
            **options,
        )

    def stop(self):
        engine, self.engine = self.engine, None
        if engine:
            engine.__exit__()

    def check(self, index, is_tuned):
        """Gives the tokens that came from kvside."""
        tokens, hit = self.engine.answer(PROMPTS[index], is_tuned)
        if tokens != self.run.known.answers[key := (self.weights, self.run.adapter if is_tuned else None, index)]:
            raise WrongAnswer(f"to {key}, after {self.run.history}")
        return hit

    def outlive_own_cache(self):
        """Until its reset, vLLM answers from its old KV, with or without kvside. None of that may be stored."""
        if self.has_own_cache:
            self.engine.answer(self.run.choice.choice(PROMPTS), self.run.choice.random() < 0.5)
            self.engine.reset()


class Run:
    def __init__(self, known, folder, sidecars, seed, lacks):
        self.known, self.folder, self.choice, self.lacks = known, str(folder), random.Random(seed), lacks
        self.nodes = [Node(self, sidecar, index == 0) for index, sidecar in enumerate(sidecars)]
        self.adapter, self.history, self.routes = 0, [], self.choice.sample(ROUTES, len(ROUTES))
        save_adapter(folder, self.adapter)

    def play(self):
        for node in self.nodes:
            node.restart()
        events = ["update"] * 8 + ["sleep", "swap", "flip"] * 3 + ["restart"] * 2
        self.choice.shuffle(events)
        hits = Counter()
        for event in events:
            self.requests()
            node, other = self.choice.sample(self.nodes, 2)
            self.history.append(event)
            hits[event] += getattr(self, event)(node, other, (self.choice.randrange(len(PROMPTS)), event == "swap"))
        self.requests()
        return hits

    def requests(self):
        for _ in range(4):
            self.choice.choice(self.nodes).check(self.choice.randrange(len(PROMPTS)), self.choice.random() < 0.4)

    # Each event gives the tokens that kvside served after it, where nothing but sharing explains them.

    def update(self, node, other, case):
        version = self.choice.choice([each for each in VERSIONS if each != node.weights])
        learners = [node, other][: self.choice.randint(1, 2)]
        for each in learners:
            self.routes.append(self.routes.pop(0))
            each.engine.update(self.routes[0], self.known.checkpoints[version])
            each.weights = version
            each.outlive_own_cache()
        return self._shared(node, other, case) if len(learners) == 2 else 0

    def swap(self, node, _, case):
        self.adapter = self.choice.choice([each for each in VERSIONS if each != self.adapter])
        save_adapter(self.folder, self.adapter)
        for each in self.nodes:
            each.engine.reread_adapter()
            each.outlive_own_cache()
        return self._shared(node, node, case)

    def sleep(self, node, _, case):
        return self._shared(node, node, case, node.engine.nap)

    def restart(self, node, _, case):
        return self._shared(node, node, case, node.restart)

    def flip(self, node, _, case):
        self._shared(node, node, case)
        failed = node.engine.counter("kvside_failed_loads")
        flip_a_bit_of_each_block(node.sidecar, self.choice, hides_it=self.lacks == "flip")
        node.engine.reset()
        node.check(*case)
        assert self.lacks or node.engine.counter("kvside_failed_loads") > failed
        return self._shared(node, node, case)

    def _shared(self, first, second, case, between=None):
        for _ in range(2):  # The first may end at a flipped bit, and store that block again.
            first.engine.reset()
            first.check(*case)
        (between or second.engine.reset)()
        hit = second.check(*case)
        # A peer's copy may have a flipped bit that nobody has met yet.
        assert hit == 3 * BLOCK or first is not second, f"no hit after {self.history}"
        return hit


def play(known, folder, seed, lacks=None):
    with ExitStack() as stack:
        flags = ["--peer-timeout=20"]
        sidecars = [stack.enter_context(kvside.Sidecar("128MiB", listen="127.0.0.1:0", flags=flags)) for _ in range(2)]
        for sidecar, peer in zip(sidecars, reversed(sidecars)):
            with sidecar.connect(timeout=60) as client:
                client.link([peer.address])
        run = Run(known, folder / "adapter", sidecars, seed, lacks)
        for node in run.nodes:
            stack.callback(node.stop)
        return run.play()


def test_random_events_on_two_nodes(known, tmp_path):
    hits = play(known, tmp_path, SEED)
    assert all(hits[event] for event in EVENTS), hits


@pytest.mark.parametrize("lacks", ["update", "swap", "flip"])
def test_the_random_events_give_wrong_answers_with_a_protection_off(known, tmp_path, lacks):
    with pytest.raises(WrongAnswer):
        play(known, tmp_path, SEED, lacks)
