"""From several seeds of each twin to who wins. A gap no wider than the spread between seeds is a tie."""

import statistics
from collections.abc import Sequence
from typing import Any

BASELINES = ("dense", "control")
AVERAGED = ("bits_per_byte", "decode_tokens_per_second", "flops_per_token", "cache_bytes_per_token")
AVERAGED_TRAINING = ("parameters", "active_parameters", "tokens", "tokens_per_second")


def judge(scores: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """Lower scores are better. `gap` is a share of the baseline's mean."""
    gap = statistics.fmean(scores) - statistics.fmean(baseline)
    is_tie = abs(gap) <= max(spread(scores), spread(baseline))
    return {"gap": gap / statistics.fmean(baseline), "verdict": "tie" if is_tie else "win" if gap < 0 else "loss"}


def spread(scores: Sequence[float]) -> float:
    return max(scores) - min(scores)


def summarise(results: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Each twin's means over its runs, its verdicts against the baselines, and the runs themselves."""
    scores = {name: [run["bits_per_byte"] for run in runs] for name, runs in results.items()}
    return {
        name: {
            **{key: statistics.fmean(run[key] for run in runs) for key in AVERAGED},
            "spread": spread(scores[name]) if len(runs) > 1 else None,
            "against": {
                base: judge(scores[name], scores[base]) for base in BASELINES if base in scores.keys() - {name}
            },
            "training": {key: statistics.fmean(run["training"][key] for run in runs) for key in AVERAGED_TRAINING},
            "runs": runs,
        }
        for name, runs in results.items()
    }
