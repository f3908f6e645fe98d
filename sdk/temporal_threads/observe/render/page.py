"""Rendering a timeline as one self-contained HTML page.

Users' text enters the page only as JSON, which the script puts in text nodes. The page's content
security policy lets nothing load, and lets nothing run except that script.
"""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template

from temporal_threads.observe.lanes import Bar, Lane, Timeline

# Up to these sizes, a browser still draws the page quickly.
_MAX_LANES = 3_000
_MAX_BARS = 20_000
_MIN_BARS_PER_LANE = 20


def render_page(timeline: Timeline) -> str:
    files = resources.files(__package__)
    html, style, script = (
        files.joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    # Inside a script element, only "<" can change how the HTML is read.
    data = json.dumps(_data(timeline), separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return Template(html).substitute(policy=policy, style=style, script=script, data=data)


def _digest(text: str) -> str:
    """Return the source expression by which a content security policy allows this inline text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(timeline: Timeline) -> dict[str, object]:
    """Return the JSON for the page's script.

    A timeline that is too large is cut down, and failures are the last thing to be left out.
    """
    lanes = [lane for section in timeline.sections for lane in section.lanes.values()]
    shown = sorted(lanes, key=lambda lane: (not lane.failure, not lane.bars))[:_MAX_LANES]
    bars_per_lane = max((len(lane.bars) for lane in shown), default=0)
    while (
        bars_per_lane > _MIN_BARS_PER_LANE
        and sum(min(len(x.bars), bars_per_lane) for x in shown) > _MAX_BARS
    ):
        bars_per_lane = bars_per_lane * 9 // 10
    notes = list(timeline.notes)
    if len(lanes) > len(shown):
        notes.append(f"{len(lanes) - len(shown):,} lanes are left out, to keep the page quick")
    if cut := sum(max(len(lane.bars) - bars_per_lane, 0) for lane in shown):
        notes.append(f"{cut:,} late bars of crowded lanes are left out, to keep the page quick")
    kept = set(map(id, shown))
    sections = [
        {
            "title": section.title,
            "subtitle": section.subtitle,
            "lanes": [
                _lane(lane, bars_per_lane) for lane in section.lanes.values() if id(lane) in kept
            ],
        }
        for section in timeline.sections
    ]
    window = {"since": timeline.since, "now": timeline.now}
    return {"title": timeline.title, **window, "notes": notes, "sections": sections}


def _lane(lane: Lane, max_bars: int) -> dict[str, object]:
    bars = sorted(lane.bars, key=lambda bar: (not bar.failure, bar.began))[:max_bars]
    return {**vars(lane), "bars": [_bar(bar) for bar in sorted(bars, key=lambda bar: bar.began)]}


def _bar(bar: Bar) -> dict[str, object]:
    return {name: value for name, value in vars(bar).items() if name not in ("lock_id", "token")}
