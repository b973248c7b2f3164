"""Importing this module registers "bypath" as a model of lm-eval. Running it runs lm-eval's own command."""

from bypath.errors import require_extra

require_extra("eval")

import lm_eval.models  # noqa: E402, F401 - lm-eval lists its own models only if it finds none registered
from lm_eval.api.registry import register_model  # noqa: E402

from bypath.evaluate.adapter import BypathLM  # noqa: E402

register_model("bypath")(BypathLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
