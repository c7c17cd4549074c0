"""The parts that the benchmarks' charts share."""

from html import escape


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def picture(width: int, height: int, shapes: list[str]) -> str:
    body = "\n".join(['<rect width="100%" height="100%" fill="white"/>', *shapes])
    style = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {style}>\n{body}\n</svg>\n'
