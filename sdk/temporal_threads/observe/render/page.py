"""A timeline as one HTML page.

Users' text enters only as JSON, which the script puts in text nodes. The page's policy lets
nothing load, and nothing run but that script.
"""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from temporal_threads.observe.lanes import Bar, Lane, Timeline

# Where a browser is still quick.
_MAX_LANES = 3_000
_MAX_BARS = 20_000
_MIN_BARS_A_LANE = 20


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
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(timeline: Timeline) -> dict[str, Any]:
    lanes = [lane for section in timeline.sections for lane in section.lanes.values()]
    shown = sorted(lanes, key=lambda lane: (not lane.failure, not lane.bars))[:_MAX_LANES]
    each = max((len(lane.bars) for lane in shown), default=0)
    while each > _MIN_BARS_A_LANE and sum(min(len(x.bars), each) for x in shown) > _MAX_BARS:
        each = each * 9 // 10
    notes = list(timeline.notes)
    if len(lanes) > len(shown):
        notes.append(f"{len(lanes) - len(shown):,} lanes are left out, to keep the page quick")
    if cut := sum(max(len(lane.bars) - each, 0) for lane in shown):
        notes.append(f"{cut:,} late bars of crowded lanes are left out, to keep the page quick")
    kept = set(map(id, shown))
    sections = [
        {
            "title": section.title,
            "subtitle": section.subtitle,
            "lanes": [_lane(lane, each) for lane in section.lanes.values() if id(lane) in kept],
        }
        for section in timeline.sections
    ]
    return {"title": timeline.title, "now": timeline.now, "notes": notes, "sections": sections}


def _lane(lane: Lane, most: int) -> dict[str, Any]:
    bars = sorted(lane.bars, key=lambda bar: (not bar.failure, bar.began))[:most]
    return {**vars(lane), "bars": [_bar(bar) for bar in sorted(bars, key=lambda bar: bar.began)]}


def _bar(bar: Bar) -> dict[str, Any]:
    return {name: value for name, value in vars(bar).items() if name not in ("lock_id", "token")}
