"""The bar chart of the race, as SVG."""

from collections.abc import Mapping

LABELS, SCALE, ROW = 150, 400, 22  # Pixels: of the names, of a share of 1, and of a model.


def chart(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: item[1])
    bottom, even = ROW * (len(ranked) + 1), LABELS + SCALE
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{even + 90}" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="15">Inference time of our file</text>',
        f'<text x="{even}" y="15" text-anchor="middle">official: 1.00</text>',
        f'<path d="M{even} {ROW}V{bottom}" stroke="#555" stroke-dasharray="4"/>',
    ]
    for number, (name, share) in enumerate(ranked, 1):
        top, width = ROW * number + 3, round(SCALE * share)
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="{ROW - 5}" fill="#2f6fb3"/>',
            f'<text x="{LABELS + width - 5}" y="{top + 13}" text-anchor="end" fill="white">'
            f"{share:.2f}</text>",
        ]
    return "\n".join([*parts, "</svg>", ""])
