"""Which adapters, experts and blocks a corpus uses, by file."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from bypath.data.survey import Survey
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_integer
from bypath.evaluate.held_out import whole_text
from bypath.evaluate.scoring import Example, examples_of, finished

MOST_FILES = 200  # a page has a row for each


def corpus_use(runtime: Runtime, found: Survey, most_windows: int) -> dict[str, Any]:
    """Each file's first `most_windows` windows or conversations run as `eval` would run them."""
    check_integer("--windows", most_windows)
    if len(found.sources) > MOST_FILES:
        raise UsageError(
            f"A page shows at most {MOST_FILES} files, not {len(found.sources):,}. Name fewer with --data."
        )
    files = {}
    for source in found.sources:
        examples = islice(examples_of(runtime, whole_text(found.only([source]))), most_windows)
        if use := _use(runtime, examples):
            files[source.name] = use
    if not files:
        raise UsageError("No file is long enough to fill a prompt. Give longer ones, or use --prompt.")
    return {"files": files}


def _use(runtime: Runtime, examples: Iterator[Example]) -> dict[str, Any] | None:
    """Shares: of the windows for what a plan chooses, and else of the tokens."""
    spec, windows, tokens = runtime.spec, 0, 0
    adapters, planned, ran = Counter[str](), np.zeros(spec.planned_experts), np.zeros(len(spec.layers))
    chosen = {layer: np.zeros(ffn.experts) for layer, ffn in spec.ffns("token_moe").items()}
    for _, request in finished(runtime, examples, wants_routes=True):
        assert request.usage is not None and request.routes is not None
        windows, tokens, ran = windows + 1, tokens + len(request.tokens), ran + request.usage.ran
        adapters.update(filter(None, [request.expert.name]))
        planned[request.usage.experts] += 1
        for layer, experts in request.routes.token_experts.items():
            chosen[layer] += np.bincount(experts.ravel(), minlength=len(chosen[layer]))
    if not windows:
        return None
    return {
        **{"windows": windows, "tokens": tokens, "blocks": (ran / tokens).tolist()},
        "adapters": {name: count / windows for name, count in adapters.most_common()},
        "experts": (planned / windows).tolist(),
        "token_experts": {str(layer): (counts / tokens).tolist() for layer, counts in chosen.items()},
    }
