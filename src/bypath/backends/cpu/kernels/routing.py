"""Which experts each token runs, as model/ffn/token_moe.py defines it, and what the expert cache should keep."""

import math

from numba import float32

from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes, kernel
from bypath.backends.cpu.kernels.residual import normalise_floats, scale_by
from bypath.backends.cpu.kernels.threads import call_job, run_job
from bypath.backends.cpu.kernels.vectors import exp, filled, load, store
from bypath.backends.cpu.sizes import LANES
from bypath.spec import ALWAYS_RUN, BONUS_DEVIATIONS, PLAN_DECAY, SIGMOID_EPS

USE_DECAY, RECENT_USE_DECAY, PLANNED_DECAY = 0.98, 0.3, 0.9  # for each token
LEAST_WORTH = 1e-9  # added at each decay, since subnormal floats are slow
TAKEN, LOWEST_RANK = -math.inf, -3e38


@kernel
def score_experts(step: Address, layer: Address, first: int, last: int, scratch: Address) -> None:
    """The exact top-k of the active tokens `first` to `last`."""
    numbers, stride, ranking = step.active + first, layer.router.tiles * LANES, scratch.floats
    _ask_router(step, layer, numbers, last - first, scratch)
    for index in range(last - first):
        token, logits = step.tokens[numbers[index]], step.router_logits + numbers[index] * stride
        record = _record(step, layer, token.position)
        token.experts, token.expert_weights = token.sequence.choices + record, token.sequence.choice_weights + record
        peak = logits[0]
        for expert in range(layer.experts):
            ranking[expert], peak = _rank(logits[expert] + layer.router_bias[expert]), max(peak, logits[expert])
        _take_best(layer, ranking, token.experts, 0)
        total = float32(0 if not layer.is_sigmoid else SIGMOID_EPS if layer.normalise_top_k else 1)
        for at in range(layer.top_k if layer.normalise_top_k else 0 if layer.is_sigmoid else layer.experts):
            total += _score(layer, logits[token.experts[at] if layer.normalise_top_k else at], peak)
        for choice in range(layer.top_k):
            token.expert_weights[choice] = _score(layer, logits[token.experts[choice]], peak) / total


@kernel
def guess_experts(step: Address, layer: Address, first: int, last: int, scratch: Address) -> None:
    """What the active tokens `first` to `last` would choose in a later layer, if nothing changed them until then."""
    _ask_router(step, layer, step.active + first, last - first, scratch)
    for index in range(first, last):
        logits = step.router_logits + step.active[index] * layer.router.tiles * LANES
        for expert in range(layer.experts):
            scratch.floats[expert] = _rank(logits[expert] + layer.router_bias[expert])
        _take_best(layer, scratch.floats, step.guessed + index * layer.top_k, 0)


@kernel
def list_guesses(step: Address, layer: Address) -> None:
    """Each guessed expert once, the surest first. A token's last choices are too often wrong to be worth a read."""
    cache, is_listed = step.expert_cache, step.scratch.index
    for expert in range(layer.experts):
        is_listed[expert] = 0
    for choice in range(layer.top_k - layer.top_k // 4):
        for index in range(step.guessing_count):
            expert, count = step.guessed[index * layer.top_k + choice], cache.guess_count
            if not is_listed[expert]:
                cache.guesses[count], cache.guessers[count] = layer.first_expert + expert, step.active[index]
                is_listed[expert], cache.guess_count = 1, count + 1


@kernel
def _ask_router(step: Address, layer: Address, numbers: Address, count: int, scratch: Address) -> None:
    """Into `router_logits`. A sigmoid router leaves their sigmoids there, since it ranks by those."""
    for index in range(count):
        scale_by(normalise_floats(step, numbers[index]), layer.router_gain, step.width)
    if step.active_count == 1:  # so this is the first thread, and the others are idle
        step.asked = layer
        run_job(step, step.jobs.share_router, (layer.router.tiles + 1) // 2, layer.router.tiles * LANES * step.width)
    else:
        multiply_router(step, layer, 0, layer.router.tiles, numbers, count)
    for index in range(count):
        row = step.router_logits + numbers[index] * layer.router.tiles * LANES
        if step.has_adapters:
            scratch.row = row
            call_job(step.jobs.update_router, step, numbers[index], layer.router.number, scratch.thread)
        for at in range(0, layer.router.tiles * LANES, LANES):
            logits = load(row + at) + load(layer.logit_bias + at)
            store(row + at, filled(1) / (exp(logits * -1) + 1) if layer.is_sigmoid else logits)


@kernel
def multiply_router(step: Address, layer: Address, first: int, last: int, numbers: Address, count: int) -> None:
    inputs = as_bytes(step.normed), 4 * step.width, numbers
    outputs = as_bytes(step.router_logits + first * LANES), 4 * layer.router.tiles * LANES, numbers
    multiply(layer.router, step.weights, first, last, inputs, outputs, count, False)


@kernel
def _score(layer: Address, logit: float, peak: float) -> float:
    """An expert's weight, but for a factor that all of a token's share."""
    return logit if layer.is_sigmoid else math.exp(logit - peak)


@kernel
def stick_to_plans(step: Address, layer: Address) -> None:
    """Choose again for each token of a sticky response, and mark its plan as worth keeping in memory."""
    use = step.expert_cache.use[layer.first_expert]
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        if token.sequence.stickiness and token.position >= token.sequence.prompt_length:
            _prefer_plan(step, layer, step.active[index], _plan_at(step, layer, token.sequence, token.position))
            plan = _plan_at(step, layer, token.sequence, token.position + 1)
            for expert in range(layer.experts):
                use[expert].planned = max(use[expert].planned, float32(plan[expert]))


@kernel
def record_use(step: Address, layer: Address) -> None:
    """Tell the expert cache what the active tokens run. In a layer without a router, that is their sequence's plan."""
    use = step.expert_cache.use[layer.first_expert]
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        if not layer.has_router:
            token.experts, token.expert_weights = token.sequence.experts, token.sequence.expert_weights
        for expert in range(layer.experts):
            use[expert].uses = _faded(use[expert].uses, USE_DECAY)
            use[expert].recent_uses = _faded(use[expert].recent_uses, RECENT_USE_DECAY)
            use[expert].planned = _faded(use[expert].planned, PLANNED_DECAY)
        for choice in range(layer.top_k):
            use[token.experts[choice]].uses += float32(1)
            use[token.experts[choice]].recent_uses += float32(1)


@kernel
def _faded(value: float, decay: float) -> float:
    return value * float32(decay) + float32(LEAST_WORTH)


@kernel
def _record(step: Address, layer: Address, position: int) -> int:
    """Where a token's choices in this layer start in its sequence's."""
    return (position * step.router_count + layer.router_index) * layer.top_k


@kernel
def _rank(score: float) -> float:
    """Above TAKEN even for NaN, since the step's buffers count on a token choosing no expert twice."""
    return score if score > LOWEST_RANK else float32(LOWEST_RANK)


@kernel
def _take_best(layer: Address, ranking: Address, chosen: Address, first: int) -> None:
    """Fill `chosen` from `first` on. The lower index wins a tie."""
    for choice in range(first, layer.top_k):
        best = 0
        for expert in range(1, layer.experts):
            if ranking[expert] > ranking[best]:
                best = expert
        chosen[choice], ranking[best] = best, TAKEN


@kernel
def _prefer_plan(step: Address, layer: Address, number: int, plan: Address) -> None:
    token, ranking = step.tokens[number], step.scratch.floats
    logits = step.router_logits + number * layer.router.tiles * LANES
    mean = variance = 0.0
    for expert in range(layer.experts):
        mean += logits[expert] / layer.experts
    for expert in range(layer.experts):
        variance += (logits[expert] - mean) ** 2 / layer.experts
    bonus = float32(token.sequence.stickiness * BONUS_DEVIATIONS * math.sqrt(variance))
    kept = min(ALWAYS_RUN, layer.top_k - 1)
    for expert in range(layer.experts):
        ranking[expert] = _rank(logits[expert] + layer.router_bias[expert] + (bonus if plan[expert] else float32(0)))
    for choice in range(kept):
        ranking[token.experts[choice]] = TAKEN
    # Weights keep the exact choice's normalisation, so an expert that stays keeps its weight.
    first_logit = logits[token.experts[0]]
    factor = token.expert_weights[0] / _score(layer, first_logit, first_logit)
    _take_best(layer, ranking, token.experts, kept)
    for choice in range(kept, layer.top_k):
        token.expert_weights[choice] = factor * _score(layer, logits[token.experts[choice]], first_logit)


@kernel
def _plan_at(step: Address, layer: Address, sequence: Address, position: int) -> Address:
    """Bring the layer's plan up to the choices of all tokens before `position`, and return its members."""
    index = layer.router_index
    plan, worth = sequence.plan + index * layer.experts, sequence.plan_worth + index * layer.experts
    if not sequence.plan_clock[index]:
        for expert in range(layer.experts):
            plan[expert], worth[expert] = 1, 0
    for earlier in range(sequence.plan_clock[index], position):
        record = _record(step, layer, earlier)
        chosen, weights = sequence.choices + record, sequence.choice_weights + record
        for expert in range(layer.experts):
            worth[expert] = _faded(worth[expert], PLAN_DECAY)
        for choice in range(layer.top_k):
            worth[chosen[choice]] += weights[choice]
            plan[chosen[choice]] = 2  # these leave last
        if earlier >= sequence.prompt_length - 1:
            _shrink(layer, plan, worth, sequence.plan_size)
        for choice in range(layer.top_k):
            plan[chosen[choice]] = min(plan[chosen[choice]], 1)
    sequence.plan_clock[index] = position
    return plan


@kernel
def _shrink(layer: Address, plan: Address, worth: Address, size: int) -> None:
    """Drop the members of least worth. The higher index loses a tie."""
    members = 0
    for expert in range(layer.experts):
        members += plan[expert] > 0
    for _ in range(members - size):
        worst = -1
        for expert in range(layer.experts):
            if plan[expert] and (worst < 0 or (plan[expert], worth[expert]) <= (plan[worst], worth[worst])):
                worst = expert
        plan[worst] = 0
