"""The chains that earlier releases have saved, where they differ from today's."""

import re

CHANGED_DEFAULTS = (
    "If it is from release 0.2 and has experts or routers, pass stacks=False to fo.soap or "
    "fo.galore, and others=False to fo.muon_with_adamw or fo.hidden_matrices."
)


def former_signatures(chain: str) -> list[str]:
    """How the first release named the stages of a chain that holds `fo.adan`.

    Its decay was a stage of its own, which was left out if it was 0 and the chain had another.
    """
    step = r"(?<![^ ])(\w*)proximal_descent([^>]*?)(?= >|$)"
    rate = r"\1scale_by_learning_rate\2"
    return [re.sub(step, old, chain) for old in (rf"\1add_decayed_weights\2 > {rate}", rate)]
