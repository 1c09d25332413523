"""The manual's pages lead where they say."""

import re

from lab.paths import REPO

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_has_its_file_and_heading():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_developers_pages_name_only_source_files_that_exist():
    def exists(path):
        crate, _, rest = path.partition("/")
        places = [path, f"dom0-agent/{path}", f"dom0-agent/{crate}/src/{rest}"]
        return any((REPO / place).exists() for place in places)

    text = "".join(prose(REPO / f"docs/{page}.md") for page in ("architecture", "development"))
    paths = re.findall(r"`([\w-]+/[\w/.-]*(?:/|\.rs|\.c|\.h))`", text)
    assert len(paths) > 40 and [path for path in paths if not exists(path)] == []
