"""Results in words."""

from clipsieve.benchmarks.results import Results


def headline(results: Results) -> str:
    lines = [
        f"{name.replace('_', ' ')} ({_count(mean['benchmarks'])}): {_change(mean)}"
        for name, mean in results["means"].items()
    ]
    return "\n".join(lines)


def _count(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"mean of {len(names)}"


def _change(scores: Results) -> str:
    if "adapted" not in scores:
        return "{value:.1f} (95% interval {low:.1f} to {high:.1f})".format(**scores["base"])
    gain = "{value:+.1f} (95% interval {low:+.1f} to {high:+.1f})".format(**scores["gain"])
    return f"{scores['base']['value']:.1f} -> {scores['adapted']['value']:.1f}, {gain}"
