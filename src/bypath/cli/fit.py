"""`bypath fit`"""

from functools import partial

from bypath.cli import options
from bypath.errors import UsageError


@partial(options.with_engine_flags, requests_choose=True)
def fit(model: options.Model, engine: options.EngineOptions, as_json: options.AsJson = False) -> None:
    """Say whether a model will run here, in what memory and disk, and about how fast, before any download."""
    from bypath.engine.config import EngineConfig
    from bypath.evaluate.fit import SHORT_CHAT_TOKENS, estimate
    from bypath.machine import in_units

    if (config := EngineConfig(**engine)).device != "cpu":
        raise UsageError("fit estimates for the CPU only. Leave out --device.")
    figures = estimate(model, config)
    size = {name: in_units(value) for name, value in figures.items() if name.endswith("_bytes")}
    short = (
        "" if config.context else f"{size['peak_bytes']} for {min(SHORT_CHAT_TOKENS, figures['context']):,} tokens, "
    )
    disk = f"{size['disk_bytes']} more, of which {size['download_bytes']} is the download"
    lines = [
        "It fits." if figures["fits"] else " ".join(["It does not fit.", *figures["problems"]]),
        f"Memory   {short}{size['full_context_peak_bytes']} with all {figures['context']:,} tokens of context. "
        f"The limit is {size['limit_bytes']}, and the least is {size['least_bytes']}",
        f"Disk     {disk if figures['disk_bytes'] else 'no more'}",
        f"Speed    about {float(format(figures['decode_tokens_per_second'], '.2g')):g} tokens a second",
    ]
    if (share := figures["resident_expert_share"] or 1) < 1:
        lines[-1] += f", with {share:.0%} of the experts in memory and the others read from disk"
    options.report(figures, as_json, lines)
