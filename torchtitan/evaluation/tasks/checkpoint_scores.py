"""Scores a checkpoint on lm-eval's tasks. Rank 0 alone runs lm-eval, and all ranks answer its requests."""

import contextlib
import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchtitan.checkpoint.interop.hints import all_stop_ids, hints_for, with_ends_of_turns
from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.config.schema import Config
from torchtitan.data.chat.opening import parse_date
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.generation_config import model_sampling
from torchtitan.evaluation.loading import (
    DEFAULT_LENGTH,
    forward_only_recipe,
    load_generator,
    load_scorer,
    no_tokenizer_error,
)
from torchtitan.evaluation.tasks.completion import PromptBatch, batch_prompts, complete
from torchtitan.evaluation.tasks.encoding import GENERATION, LikelihoodRequests, RequestEncoder
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.evaluation.tasks.selection import TaskSelection
from torchtitan.evaluation.tasks.suite import Scores, open_suites
from torchtitan.log import logger
from torchtitan.parallel.forward_only import Scorer
from torchtitan.progress import task
from torchtitan.runtime.device import compute_dtype, keep_freed_memory
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.chat.encoder import ChatEncoder

_STDERR = "_stderr"


@dataclass(frozen=True)
class TaskScores:
    tasks: Scores
    stderr: Scores  # of the metrics that have one
    seq_len: int
    precision: str
    seconds: float


class TaskModel:
    """Answers lm-eval's requests with a checkpoint's model, which it loads when first needed.

    All ranks make the same calls.
    """

    def __init__(self, world: World, config: Config, checkpoint: str, seq_len_name: str) -> None:
        opened = open_any(checkpoint, config, world)
        self._world, self._opened = world, opened
        with world.raise_on_all_ranks():
            self._resolved = config, shape, tokenizer = resolve_model(config, opened)
            if tokenizer is None:
                raise no_tokenizer_error(opened)
            # A short fine-tune does not shorten the context that the model came with.
            longest = max(opened.state.trained_length or 0, opened.state.hints.get("context_length", 0))
            self.seq_len = config.validation.seq_len or longest or shape.max_positions or DEFAULT_LENGTH
            shape.check_length(self.seq_len, seq_len_name)
            self._recipe = forward_only_recipe(config, opened.state, self.seq_len, world.size)
        self.dtype = compute_dtype(config.training.mixed_precision_param, world.device)
        self._encoder = RequestEncoder(tokenizer, self.seq_len, seq_len_name)
        self._hints = hints_for(opened.state, tokenizer)
        self._meshes = Meshes(self._recipe.layout, world.device.type)
        self._scorer: Scorer | None = None
        keep_freed_memory()

    def use_chat_template(self) -> ChatEncoder:
        """Treats all later requests as texts that the chat template has rendered."""
        chat = ChatEncoder(self._encoder.tokenizer, parse_date(self._resolved.config.data.chat_date))
        self._encoder = self._encoder.with_template(chat)
        with contextlib.suppress(InputError):  # a template that could not be trained on can still give a prompt
            self._hints = with_ends_of_turns(self._hints, self._encoder.tokenizer)
        return chat

    def answer(self, requests: Sequence[Any]) -> list[Any]:
        """Answers lm-eval's instances, of any kinds. Ranks other than the first may pass none."""
        world, batch_size = self._world, self._recipe.config.validation.local_batch_size
        with world.raise_on_all_ranks():
            likelihood_requests = LikelihoodRequests(
                [each for each in requests if each.request_type != GENERATION], self._encoder
            )
            prompts = []
            if wanted := [each for each in requests if each.request_type == GENERATION]:
                self._recipe.description.check_cache("Leave out the tasks that generate text.")
                own = model_sampling(self._hints.get("generation", {}), self._opened.name)
                prompts = batch_prompts(wanted, self._encoder, batch_size, own)
        likelihoods, texts = iter(self._score(likelihood_requests)), iter(self._complete(prompts))
        return [next(texts if each.request_type == GENERATION else likelihoods) for each in requests]

    def _score(self, likelihood_requests: LikelihoodRequests) -> list[Any]:
        likelihoods = Likelihoods.distribute(
            likelihood_requests.take_continuations(), self._recipe, self.seq_len, self._meshes, self._world
        )
        if not likelihoods.count:
            return likelihood_requests.answers(None)
        self._scorer = self._scorer or load_scorer(self._recipe, self._meshes, self._opened, self._world)
        logger.info(f"Scoring {likelihoods.count:,} continuations.")
        with task("scoring the tasks"), self._meshes.without_timeout(self._world):
            return likelihood_requests.answers(likelihoods.score(self._scorer))

    def _complete(self, batches: list[PromptBatch]) -> list[str]:
        """Generates the answers. Each tensor-parallel group holds the whole model, and takes a share of the batches."""
        world, degree, tokenizer = self._world, self._meshes.tp.size(), self._encoder.tokenizer
        if not (count := world.broadcast(sum(len(batch.tokens) for batch in batches))):
            return []
        self._scorer = None
        gc.collect()  # so that the two copies of the weights are never held at once
        shares = [batches[group :: world.size // degree] for group in range(world.size // degree)]
        own = world.control.scatter([shares[rank // degree] for rank in range(world.size)])
        generator = load_generator(world, self._resolved, self._opened, self._meshes.tp)
        stop, texts = set(all_stop_ids(self._hints, tokenizer)), dict[int, str]()
        logger.info(f"Generating {count:,} answers.")
        with task("generating"), world.raise_on_all_ranks():  # a group's ranks have the same logits, and fail alike
            for batch in own:
                texts |= complete(batch, generator, tokenizer, stop)
        return [text for _, text in sorted(world.merge(texts).items())]


def evaluate_tasks(world: World, config: Config, checkpoint: str, selection: TaskSelection) -> TaskScores:
    """Scores a checkpoint on the selected tasks. Only rank 0's result holds the scores."""
    model = TaskModel(world, config, checkpoint, selection.names.seq_len)
    with task("opening the tasks"), world.raise_on_all_ranks():
        suites = [] if world.rank else open_suites(selection)
    began, scores = time.perf_counter(), Scores()
    answers = iter(model.answer([request for suite in suites for request in suite.requests]))
    with task("computing the metrics"), world.raise_on_all_ranks():
        for suite in suites:
            scores |= suite.scores([next(answers) for _ in suite.requests], stderr=True)
    values = {name: {key: x for key, x in row.items() if _STDERR not in key} for name, row in scores.items()}
    errors = {
        name: {key.replace(_STDERR, ""): x for key, x in row.items() if _STDERR in key} for name, row in scores.items()
    }
    precision = str(model.dtype).removeprefix("torch.")
    return TaskScores(values, errors, model.seq_len, precision, time.perf_counter() - began)
