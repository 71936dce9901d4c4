"""Results as JSON lines while they come, and as Markdown tables at the end."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# Heading: the format of a record's entry. It is blank where the record lacks a key.
RESULTS = {
    "model": "{model}",
    "images": "{images}",
    "protocol": "{protocol}",
    "clients": "{clients}",
    "server": "{server}",
    "images/s": "{images_per_second:,.0f}",
    "× best peer": "{lead:.2f}",  # noqa: RUF001
    "median ms": "{median_ms:.2f}",
    "p99 ms": "{p99_ms:.1f}",
    "cores": "{server_cores:.1f}",
    "host MB": "{host_mb:,.0f}",
    "GPU MB": "{gpu_mb:,.0f}",
    "boxes": "{boxes:.1f}",
    "agree": "{agreement:.0%}",
    "errors": "{errors}",
    "lost processes": "{lost_processes}",
}
INSIDE = {
    "cell": "{model},{images},{protocol},{clients}",
    "server": "{server}",
    "batch": "{mean_batch:.1f}",
    **{
        f"{stage} ms": f"{{stage_ms[{stage}]:.2f}}"
        for stage in ("queue", "cpu_decode", "decode", "preprocess", "network", "nms")
    },
    "CUDA": "{decoders[cuda]:.0%}",
    "CPU": "{decoders[cpu]:.0%}",
    "cores: worker": "{worker_cores:.1f}",
    "front ends": "{frontend_cores:.1f} of {frontends}",
    "load": "{load_cores:.1f}",
    "front end MB (own share)": "{frontend_rss_mb:.0f} ({frontend_pss_mb:.0f})",
}
START = {
    "server": "{server}",
    "model": "{model}",
    "seconds to ready": "{ready_seconds:.1f}",
    "idle cores": "{idle_cores:.2f}",
    "host MB": "{host_mb:,.0f}",
    "GPU MB": "{gpu_mb:,.0f}",
}
DECODER = {
    "images": "{images}",
    "images/s alone: the hardware decoder": "{decoded_per_second[hardware]:,.0f}",
    "detectd's kernels": "{decoded_per_second[kernels]:,.0f}",
    "all cores": "{decoded_per_second[cpu]:,.0f}",
}
FAILURES = {"server": "{server}", "failed at": "{at}", "cause": "{failure}"}
_CELL = ("model", "images", "protocol", "clients")


class Report:
    def __init__(self, path: Path | None) -> None:
        self.records: list[Record] = []
        self._path = path

    def add(self, record: Record) -> None:
        """Written at once, so that a run which is cut short leaves what it has."""
        record = {key: _rounded(value) for key, value in record.items() if value is not None}
        self.records.append(record)
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(record), file=file)
        else:
            print(json.dumps(record), file=sys.stderr)

    def having(self, key: str) -> list[Record]:
        return [record for record in self.records if key in record]

    def markdown(self) -> str:
        cells: dict[tuple[Any, ...], list[Record]] = {}
        for record in self.having("images_per_second"):
            cells.setdefault(tuple(record[key] for key in _CELL), []).append(record)
        tables = (
            (RESULTS, [row for rivals in cells.values() for row in _with_leads(rivals)]),
            (INSIDE, self.having("mean_batch")),
            (START, self.having("ready_seconds")),
            (DECODER, self.having("decoded_per_second")),
            (FAILURES, self.having("failure")),
        )
        return "\n\n".join(_table(columns, rows) for columns, rows in tables if rows)


def _with_leads(rivals: list[Record]) -> list[Record]:
    best = max((one["images_per_second"] for one in rivals if one["peer"]), default=0)
    return [one | {"lead": one["images_per_second"] / best} if best else one for one in rivals]


def _table(columns: dict[str, str], records: list[Record]) -> str:
    rows: list[Iterable[str]] = [columns, ["---"] * len(columns)]
    rows += [[_entry(form, record) for form in columns.values()] for record in records]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _entry(form: str, record: Record) -> str:
    try:
        return " ".join(form.format_map(record).split()).replace("|", "\\|")
    except KeyError:
        return ""


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return round(value, 3) if isinstance(value, float) else value
