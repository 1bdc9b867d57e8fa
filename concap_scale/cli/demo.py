"""`concap demo`."""

from concap_scale.cli.flags import Json
from concap_scale.cli.output import print_json, print_table, progress


def demo(json: Json = False) -> None:
    """Train two small networks on 8 x 8 digits, with true and with random labels, and measure both."""
    from concap_scale.experiments.demo import run_demo

    with progress() as show:
        results = run_demo(show)
    if json:
        print_json({name: result.to_dict() for name, result in results.items()})
        return
    rows = [
        (
            name,
            f"{r.accuracy:.1%}",
            f"{r.bits:.4f}",
            f"± {r.spectrum.entropy.half_width:.4f}",
            f"{r.effective_concepts:.0f}",
        )
        for name, r in results.items()
    ]
    print_table([("labels", "training accuracy", "capacity, bits", "95% numerical", "effective concepts"), *rows])
    ratio = results["random"].effective_concepts / results["true"].effective_concepts
    print(
        f"\nOn {results['true'].n_concepts:,} digits, memorising takes {ratio:.1f} times as many concepts as learning."
    )
