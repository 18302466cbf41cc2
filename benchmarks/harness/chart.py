"""The chart of docs/performance.md, as SVG."""

from html import escape

COLOURS = ("#2563eb", "#94a3b8", "#d6b47a", "#86b8a1")


def bar_chart(figures: dict[str, dict[str, float]]) -> str:
    """`figures[workload][server]`. Each workload is scaled to its fastest server."""
    parts, y = [], 8
    for workload, by_server in figures.items():
        parts.append(f'<text x="12" y="{y + 14}" font-weight="bold">{escape(workload)}</text>')
        for index, (server, figure) in enumerate(by_server.items()):
            width = round(330 * figure / max(by_server.values()))
            parts.append(
                f'<rect x="230" y="{y + 2}" width="{width}" height="15" fill="{COLOURS[index % len(COLOURS)]}"/>'
            )
            parts.append(
                f'<text x="{236 + width}" y="{y + 14}">{escape(server)} {figure:,.{2 if figure < 10 else 0}f}</text>'
            )
            y += 19
        y += 12
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
