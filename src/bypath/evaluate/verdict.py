"""From several seeds of each twin to who wins.

A gap no wider than the spread between seeds is a tie. Too few seeds prove nothing, and neither does a broken router.
"""

import statistics
from collections.abc import Sequence
from typing import Any

BASELINES = ("dense", "control")
CONTROLS = ("control", "other-control")  # with the two nearest numbers of layers. The better one is the baseline
LEAST_SEEDS = 3
SHARE_GAP = 0.2  # how far a depth router may be off its capacity, as a share of it
AVERAGED = ("bits_per_byte", "decode_tokens_per_second", "flops_per_token", "cache_bytes_per_token")
AVERAGED_TRAINING = ("parameters", "active_parameters", "tokens", "tokens_per_second")

Runs = Sequence[dict[str, Any]]


def judge(scores: Sequence[float], baseline: Sequence[float], routers_work: bool = True) -> dict[str, Any]:
    """Lower scores are better. `gap` is a share of the baseline's mean."""
    gap = statistics.fmean(scores) - statistics.fmean(baseline)
    if min(len(scores), len(baseline)) < LEAST_SEEDS:
        verdict = "unproven"
    elif abs(gap) <= max(spread(scores), spread(baseline)):
        verdict = "tie"
    else:
        verdict = "loss" if gap > 0 else "win" if routers_work else "unproven"
    return {"gap": gap / statistics.fmean(baseline), "verdict": verdict}


def spread(scores: Sequence[float]) -> float:
    return max(scores) - min(scores)


def is_off_capacity(share: float, capacity: float) -> bool:
    return abs(share - capacity) > SHARE_GAP * capacity


def router_faults(run: dict[str, Any]) -> list[str]:
    """Why a run's score is not that of the routed model that it was meant to be."""
    faults = [
        f"layer {layer} ran {share:.1%} of tokens, for a capacity of {run['capacity']:.1%}"
        for layer, share in run["realised_share"].items()
        if is_off_capacity(share, run["capacity"])
    ]
    use = run["expert_use"]
    used = sum(share > 0 for share in use)
    if 2 * used < len(use):
        faults.append(f"only {used} of {len(use)} experts were ever chosen")
    elif used < len(use) and set(use) == {0, 1}:
        faults.append("every text got the same plan")
    return faults


def summarise(results: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Each twin's means over its runs, its verdicts against the baselines, and the runs themselves."""
    scores = {name: [run["bits_per_byte"] for run in runs] for name, runs in results.items()}
    best = {
        "dense": "dense",
        "control": min(scores.keys() & CONTROLS, key=lambda name: (sum(scores[name]), name), default=""),
    }
    summaries = {}
    for name, runs in results.items():
        faults = [f"seed {run['seed']}: {fault}" for run in runs for fault in router_faults(run)]
        baselines = {base: twin for base, twin in best.items() if twin in scores.keys() - {name}}
        summaries[name] = {
            **_means(runs, AVERAGED),
            "spread": spread(scores[name]) if len(runs) > 1 else None,
            "against": {base: judge(scores[name], scores[twin], not faults) for base, twin in baselines.items()},
            "sources": _means([run["sources"] for run in runs], list(runs[0]["sources"])),
            "router_faults": faults,
            "training": _means([run["training"] for run in runs], AVERAGED_TRAINING),
            "runs": runs,
        }
    return summaries


def _means(runs: Runs, keys: Sequence[str]) -> dict[str, float]:
    return {key: statistics.fmean(run[key] for run in runs) for key in keys}
