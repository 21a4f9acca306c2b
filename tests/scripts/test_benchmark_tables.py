from pathlib import Path

from scripts.benchmark import tables


def test_publishing_replaces_only_the_tables_that_were_measured(monkeypatch):
    monkeypatch.setattr(tables, "tables", [])
    monkeypatch.setattr(tables, "charts", {"plot.svg": "<svg/>"})
    old, other = "| A | B |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n", "| A | C |\n|---|---|\n| 5 | 6 |\n"
    Path("docs").mkdir()
    pages = Path("README.md"), Path("docs/page.md")
    for page in pages:
        page.write_text(f"Text\n\n{other}\n{old}\nMore\n")
    tables.row("A", "B", is_head=True)
    tables.row(7, 8)
    tables.publish(Path())
    for page in pages:
        assert page.read_text() == f"Text\n\n{other}\n| A | B |\n|---|---|\n| 7 | 8 |\n\nMore\n"
    assert Path("docs/plot.svg").read_text() == "<svg/>"
