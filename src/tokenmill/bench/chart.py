"""`tokenmill bench chart`: the speeds in some reports of `bench model`, as a row of bars for each workload."""

import importlib.util
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..files import read_text, write_atomically
from .tables import machine_of

_UNDATED: dict[str, dict[str, None]] = {".svg": {"Date": None}, ".png": {}, ".pdf": {"CreationDate": None}}
_REPEATABLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "tokenmill"}  # the same reports give the same file
_OUR_COLOUR = "#1f6feb"
_PEER_COLOUR = "#b6bec8"


class _Bar(NamedTuple):
    label: str
    speed: float
    ratio: float | None  # of our speed to a peer's


Panels = dict[tuple[str, str], list[list[_Bar]]]  # for each model and workload, the bars of each report


def _read(files: Sequence[Path]) -> tuple[Panels, str]:
    """Returns the bars of the reports in `files`, and the machines that they name."""
    panels: Panels = {}
    machines = []
    for file in files:
        text = read_text(file)
        bars: dict[tuple[str, str], list[_Bar]] = {}
        try:
            report = json.loads(text)
            machines.append(machine_of(report))
            for row in report["results"]:
                ratio = None if row["engine"] == "tokenmill" else float(row["tokenmill_ratio"])
                bar = _Bar(
                    label=f"{row['engine']} {row['precision']}", speed=float(row["tokens_per_second"]), ratio=ratio
                )
                bars.setdefault((Path(report["model"]).name, str(row["workload"])), []).append(bar)
        except (ValueError, LookupError, TypeError):
            bars = {}
        if not bars:
            raise ValueError(f"{file} is not what `bench model --json` prints when it compares engines")
        for key, group in bars.items():
            panels.setdefault(key, []).append(group)
    return panels, "; ".join(dict.fromkeys(machines))


def _draw_panel(axes: Any, groups: list[list[_Bar]], labelled: bool) -> None:
    bars = [bar for group in groups for bar in group]
    places = [-0.5 * number for number, group in enumerate(groups) for _ in group]
    places = [gaps - index for index, gaps in enumerate(places)]
    drawn = axes.barh(
        places, [b.speed for b in bars], 0.9, color=[_PEER_COLOUR if b.ratio else _OUR_COLOUR for b in bars]
    )
    notes = [
        f"{bar.speed:.{0 if bar.speed >= 10 else 1}f}" + (f"  ({bar.ratio:.2f}x)" if bar.ratio else "") for bar in bars
    ]
    axes.bar_label(drawn, notes, padding=3, fontsize=8)
    axes.set_yticks(places, [bar.label * labelled for bar in bars], fontsize=8)
    axes.set_xlim(0, max(bar.speed * (1.6 if bar.ratio else 1.25) for bar in bars))
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(reports: Sequence[Path], out: Path) -> None:
    if (suffix := out.suffix.lower()) not in _UNDATED:
        raise ValueError(f"--out must end in {', '.join(_UNDATED)}, but it is {out}")
    panels, machines = _read(reports)
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("a chart needs matplotlib, which is in tokenmill's extra [bench]")
    import matplotlib
    from matplotlib.figure import Figure

    rows = {model: [key for key in panels if key[0] == model] for model, _ in panels}
    heights = [3 + max(sum(len(group) + 0.5 for group in panels[key]) for key in keys) for keys in rows.values()]
    figure = Figure(figsize=(10, 0.4 + 0.19 * sum(heights)), layout="constrained")
    figure.supxlabel(f"Tokens per second on {machines}. In brackets: tokenmill's speed over that peer's.", fontsize=8)
    strips = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0]
    for strip, (model, keys) in zip(strips, rows.items(), strict=True):
        strip.suptitle(model, x=0.01, ha="left", fontsize=10, fontweight="bold")
        labels: list[str] = []
        for axes, key in zip(strip.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            before = labels
            labels = [bar.label for group in panels[key] for bar in group]
            _draw_panel(axes, panels[key], labels != before)
            axes.set_title(key[1], loc="left", fontsize=9)
    picture = io.BytesIO()
    with matplotlib.rc_context(_REPEATABLE):
        figure.savefig(picture, format=suffix[1:], dpi=150, metadata=_UNDATED[suffix])
    write_atomically(out, picture.getvalue())
